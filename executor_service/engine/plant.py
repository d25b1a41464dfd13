"""What all the runs of one executor share."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from executor_service.delivery.assembly import Delivery
from executor_service.delivery.patience import is_set_within
from executor_service.delivery.run_writer import Change
from executor_service.engine.attempts import AttemptTimer
from executor_service.engine.loading import WorkflowCache
from executor_service.engine.slots import Slots
from executor_service.graph.outcomes import Stopped, StopReason
from executor_service.processes.watchdog import Watchdog
from executor_service.settings import ExecutorSettings
from executor_service.store.run import Run
from service_kit.database import Database

if TYPE_CHECKING:
    from executor_service.engine.invocation import Invocation

P = ParamSpec("P")
T = TypeVar("T")

_LAPSED = Stopped(StopReason.LEASE_LOST, "its executor could not renew its lease in time")
_LABEL_SETS_REMEMBERED = 10_000


class Plant:
    def __init__(
        self,
        settings: ExecutorSettings,
        database: Database,
        delivery: Delivery,
        holder: str,
        watchdog: Watchdog,
    ) -> None:
        self.settings = settings
        self.database = database
        self.holder = holder
        self.watchdog = watchdog
        self.loop = asyncio.get_running_loop()
        self.storage = delivery.storage
        self.accounting = delivery.accounting
        self.shipper = delivery.shipper
        # The runs that it holds, sub-runs included.
        self.active: dict[str, Invocation] = {}
        self.committer = delivery.committer
        self.ledger = delivery.ledger
        self.writer = delivery.writer
        self.workflows = WorkflowCache(database)
        self.sweeper = AttemptTimer()
        self.slot_freed = asyncio.Event()
        self.slots = Slots(settings.max_runs, self.slot_freed.set)
        self._news: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        # Runs that an embedded executor could not finish, and why.
        self.given_up: dict[str, str] = {}
        self.leased_until = 0.0
        # It is shutting down, so no node starts.
        self.draining = False
        self.unlimited_labels: dict[frozenset[tuple[str, str]], None] = {}

    @property
    def outage(self) -> str:
        return self.storage.reason or self.accounting.reason

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Like `Database.read`, but waits out an outage."""
        return await self.storage.retry_until_available(
            partial(self.database.read, work, *args, **kwargs)
        )

    async def write(self, change: Change) -> Run | None:
        """Like `RunWriter.write`, but waits out an outage."""
        return await self.storage.retry_until_available(partial(self.writer.write, change))

    def check_lease(self) -> None:
        """Let go of all runs if the lease has lapsed, which a freeze can hide from any timer."""
        # Nobody takes a run from an embedded process that is alive, even if it was suspended.
        if not self.settings.embedded and self.loop.time() >= self.leased_until:
            self.let_go(_LAPSED)

    def let_go(self, why: Stopped) -> None:
        for invocation in list(self.active.values()):
            invocation.tenure.stop(why)

    def announce(self, run_id: str) -> None:
        """Wake those who wait for this run: an invocation of it began or ended here."""
        if news := self._news.pop(run_id, None):
            news.set()

    async def await_news(self, run_id: str, seconds: float) -> None:
        await is_set_within(self._news.setdefault(run_id, asyncio.Event()), seconds)

    def note_limited(self, labels: frozenset[tuple[str, str]], limited: bool) -> None:
        """Remember the labels that no standing budget covers, for when accounting is down."""
        self.unlimited_labels.pop(labels, None)
        if not limited:
            self.unlimited_labels[labels] = None
            if len(self.unlimited_labels) > _LABEL_SETS_REMEMBERED:
                del self.unlimited_labels[next(iter(self.unlimited_labels))]
