"""Reads, claims and changes runs for an invocation, which waits out any outage."""

import time
from collections.abc import Callable
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from msgspec import Struct
from sqlalchemy import Connection

from executor_service.delivery.assembly import Delivery
from executor_service.delivery.run_writer import Change
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Signal
from executor_service.graph.outcomes import Completed
from executor_service.graph.recovery import Snapshot
from executor_service.lifecycle.happenings import Claimed, Happening, HolderLost
from executor_service.lifecycle.run import Run, Status
from executor_service.lifecycle.table import advance
from executor_service.store import retention, runs, sessions, signals
from service_kit.database import Database
from service_kit.errors import RuntallyError

P = ParamSpec("P")
T = TypeVar("T")


class RunStore:
    def __init__(self, database: Database, delivery: Delivery, holder: str) -> None:
        self._database = database
        self._delivery = delivery
        self.patiently = delivery.storage.retry_until_available
        self._holder = holder

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self.patiently(partial(self._database.read, work, *args, **kwargs))

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self.patiently(partial(self._database.write, work, *args, **kwargs))

    async def change(self, old: Run | None, new: Run) -> Run | None:
        """The run as stored, or None if someone else changed or created it first."""
        if stored := await self.patiently(partial(self._delivery.writer.write, Change(old, new))):
            return stored
        # If the answer to a commit is lost, the second try finds the run changed by the first.
        stored = await self.read(runs.get, new.id)
        is_ours = stored and _what_changes(stored) == _what_changes(new)
        return stored if is_ours else None

    async def is_over(self, run_id: str) -> bool:
        return await self.read(retention.is_over, run_id)

    async def next_invocation(self, run: Run) -> int:
        ask = partial(self._delivery.ledger.next_invocation, run)
        return await self._delivery.accounting.retry_until_available(ask, RuntallyError)

    async def expect_signal(
        self, root_id: str, wait: str, event: str, deadline: float
    ) -> Signal | None:
        found = await self.write(signals.expect, self._database, root_id, wait, event, deadline)
        return Signal(*found) if found else None

    async def snapshot_of(self, run_id: str) -> Snapshot:
        read = partial(self._delivery.ledger.snapshot, await self.read(runs.find, run_id))
        return await self._delivery.accounting.retry_until_available(read)

    async def result_of(self, run: Run) -> Completed | None:
        read = partial(self._delivery.ledger.result_of, run)
        return await self._delivery.accounting.retry_until_available(read)

    async def create_sub_run(self, new: Run, invocation: int) -> Run | None:
        claimed, _ = advance(new, Claimed(self._holder, invocation), time.time())
        return await self.change(None, claimed)

    async def claim_sub_run(self, child: Run, *happenings: Happening) -> Run | None:
        """Whoever holds a run may take its sub-runs, whichever executor they name."""
        lost = [HolderLost()] if child.status is Status.RUNNING else []
        claim, new = Claimed(self._holder, await self.next_invocation(child)), child
        for happening in (*lost, *happenings, claim):
            new, _ = advance(new, happening, time.time())
        return await self.change(child, new)


class KeptSessions(Struct, frozen=True):
    """Implements `Sessions`."""

    store: RunStore
    state_key: str
    workflow: str

    async def load(self, key: str) -> str:
        return await self.store.read(sessions.load, self._whole(key))

    async def keep(self, key: str, session_id: str) -> None:
        await self.store.write(sessions.keep, self._whole(key), session_id)

    def _whole(self, key: str) -> str:
        return short_hash(self.state_key, self.workflow, key)


def _what_changes(run: Run) -> tuple[object, ...]:
    return run.status, run.invocation, run.holder, run.workspace
