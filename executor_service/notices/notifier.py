"""What the engine sees of notices: it says that a run ends, and the notice is stored and sent."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

import grpc

from executor_service.delivery.assembly import Delivery
from executor_service.graph.targets import Target
from executor_service.lifecycle.run import Run
from executor_service.notices import addresses, wording
from executor_service.notices.outbox import Letter, Outbox
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.accounting.v1.budgets_pb2 import BudgetStatus, ListBudgetsRequest
from service_kit.channels import rpc_errors
from service_kit.database import Database
from service_kit.errors import RuntallyError, Unavailable
from service_kit.logs import get_logger

log = get_logger(__name__)

TargetsOf = Callable[[Run], Awaitable[Sequence[Target]]]

_BUDGET_SECONDS = 5
_ANSWER_SECONDS = 30


class Notifier:
    def __init__(
        self,
        database: Database,
        outbox: Outbox,
        delivery: Delivery,
        accounting: grpc.aio.Channel,
        targets_of: TargetsOf,
        wake_sender: Callable[[], None],
        command_options: Sequence[str],
    ) -> None:
        self._database = database
        self._outbox = outbox
        self._delivery = delivery
        self._accounting = AccountingServiceStub(accounting)
        self._targets_of = targets_of
        self._wake_sender = wake_sender
        self._command_options = command_options
        self._patiently = delivery.storage.retry_until_available
        # Saves writing a budget's notice again. The outbox would pass it over.
        self._announced: set[tuple[str, Target]] = set()

    async def prepare(self, run: Run) -> str | None:
        """Call it before storing a run that has paused or ended. Returns the id to `release`."""
        if run.parent_id or not (targets := await self._targets(run)):
            return None
        await self._delivery.accounting.retry_until_available(partial(self._check_budgets, [run]))
        if not (wanting := [target for target in targets if target.wants(wording.event_of(run))]):
            return None
        await asyncio.to_thread(_hide_secrets, targets, run)
        notice = wording.of_run(run, self._command_options)
        letters = [Letter(notice, target, run.request.workspace.directory) for target in wanting]
        await self._patiently(partial(self._database.write, self._outbox.add, letters, run))
        return notice.id

    async def release(self, notice_id: str) -> None:
        # Without this write the notice still goes out, unless the run goes on first.
        with suppress(RuntallyError):
            await self._database.write(self._outbox.release, notice_id)
        self._wake_sender()

    async def watch_budgets(self, held: Callable[[], Iterable[Run]]) -> None:
        """Finds the marks that are passed in the middle of a run."""
        while True:
            await asyncio.sleep(_BUDGET_SECONDS)
            with suppress(Unavailable):
                await self._check_budgets([run for run in held() if not run.parent_id])

    async def _targets(self, run: Run) -> Sequence[Target]:
        try:
            return await self._patiently(partial(self._targets_of, run))
        except RuntallyError:
            # Its files no longer load, which is also why it has failed.
            return ()

    async def _check_budgets(self, runs: Sequence[Run]) -> None:
        watchers = [
            (run, target)
            for run in runs
            if run.request.labels
            for target in await self._targets(run)
            if target.wants("budget")
        ]
        if not watchers:
            return
        asked_at, statuses, now = time.time(), await self._standing_budgets(), time.time()
        letters = {
            (notice.id, target): Letter(notice, target, run.request.workspace.directory)
            for run, target in watchers
            for status in statuses
            for notice in wording.of_budget(run, status, asked_at, now)
            if (notice.id, target) not in self._announced
        }
        # One at a time, so that they keep their order and replicas cannot deadlock.
        for key, letter in letters.items():
            await self._patiently(partial(self._database.write, self._outbox.add, [letter], None))
            self._announced.add(key)
        if letters:
            self._wake_sender()

    async def _standing_budgets(self) -> list[BudgetStatus]:
        request, statuses = ListBudgetsRequest(page_size=1000), list[BudgetStatus]()
        try:
            while True:
                with rpc_errors():
                    page = await self._accounting.ListBudgets(request, timeout=_ANSWER_SECONDS)
                statuses += page.budgets
                if not page.next_page_token:
                    return statuses
                request.page_token = page.next_page_token
        except Unavailable:
            raise
        except RuntallyError as error:
            log.warning("budgets_not_read", error=str(error))
            return []


def _hide_secrets(targets: Sequence[Target], run: Run) -> None:
    # A broken `.env` file has failed the run, and that notice must still be stored.
    with suppress(RuntallyError):
        environment = addresses.environment_for(run.request.workspace.directory)
        for target in targets:
            addresses.hide_secrets(target, environment)
