"""Takes an invocation from its claim to its last write, and performs what the lifecycle asks."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from executor_service.delivery.assembly import Delivery
from executor_service.delivery.events import brief
from executor_service.engine.budgets import BudgetChecks, BudgetKeeper
from executor_service.engine.execution import Execution
from executor_service.engine.invocation import INTERRUPTED, HeldRuns, Invocation
from executor_service.engine.run_store import RunStore
from executor_service.engine.sub_runs import Limits
from executor_service.engine.turns import DirectoryTurn
from executor_service.graph.joins import Verdict
from executor_service.graph.outcomes import NOT_STARTED, Completed, StopReason
from executor_service.launchers.attempts import failure_from
from executor_service.launchers.folders import RunFolders
from executor_service.lifecycle.happenings import CancelAsked, Effect, Finished
from executor_service.lifecycle.run import FINAL, Run, Status
from executor_service.lifecycle.table import advance
from executor_service.notices.notifier import Notifier
from executor_service.processes.stopping import Stoppable
from executor_service.store import runs
from executor_service.workspaces.losses import with_folders_noted
from runtally_api.accounting.v1.events_pb2 import Event, InvocationEnded
from runtally_api.accounting.v1.usage_pb2 import ExpectedEvents
from runtally_api.executor.v1.executor_pb2 import RunMetadata
from service_kit.crash_points import crash_point
from service_kit.errors import RuntallyError
from service_kit.logs import get_logger
from service_kit.metrics import Counter, Histogram

log = get_logger(__name__)

ENDED = Counter("runtally_runs_ended_total", "Runs that ended or paused.", ["status"])
DURATION = Histogram(
    "runtally_run_seconds",
    "Time from a top-level run's start to its end, queues and pauses included.",
    ["status"],
    buckets=(1, 5, 15, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 86400),
)

# How long an executor that lets go of a run tries to write what it still has in memory.
_PARTING_SECONDS = 3.0


class Driver:
    def __init__(
        self,
        execution: Execution,
        store: RunStore,
        delivery: Delivery,
        held: HeldRuns,
        notifier: Notifier,
        data_dir: Path,
    ) -> None:
        self._notifier = notifier
        self._data_dir = data_dir
        self._execution = execution
        self._store = store
        self._delivery = delivery
        self._held = held
        self._budget_checks = BudgetChecks(delivery.ledger, delivery.accounting)

    async def drive(
        self, invocation: Invocation, limits: Limits | None = None
    ) -> tuple[Run | None, Completed]:
        """The run as it ended, or None if this executor let go of it first, and its result."""
        limits = limits or Limits(
            BudgetKeeper(invocation, self._budget_checks, self._store), DirectoryTurn()
        )
        stored = None
        try:
            try:
                result = await self._execution.run(invocation, limits, self.drive)
            except Exception as error:
                result = Verdict(failure_from(error).error)
            if not invocation.ownership.stopped:
                finished = invocation.finished_with(result, limits.budgets.refusal_from_above)
                with Stoppable(invocation.ownership):
                    stored = await self._finish(invocation, invocation.run, finished)
            if stored is None:
                await self._let_go(invocation)
            return stored, result.result if isinstance(result, Verdict) else Completed("")
        finally:
            limits.budgets.close()
            invocation.end(stored)

    async def _finish(self, invocation: Invocation, run: Run, finished: Finished) -> Run | None:
        new, effects = advance(run, finished, time.time())
        new = replace(new, ending=replace(new.ending, error=brief(new.ending.error)))
        notice_id = None
        for effect in effects:
            match effect:
                case Effect.CLOSE_SUB_RUNS | Effect.CANCEL_SUB_RUNS if invocation.has_history:
                    await self._close_sub_runs(invocation, effect is Effect.CANCEL_SUB_RUNS)
                case Effect.RECORD_END:
                    ended = InvocationEnded(status=new.status, error=new.ending.error)
                    invocation.journal.add(Event(invocation_ended=ended))
                    await invocation.journal.commit()
                case Effect.FETCH_TOTALS:
                    new = replace(new, totals=await self._totals(invocation))
                case Effect.NOTIFY:
                    notice_id = await self._notifier.prepare(new)
        if new.workspace and new.status not in FINAL:
            artifacts = RunFolders.of(self._data_dir, run).artifacts_path
            noted = await asyncio.to_thread(with_folders_noted, new.workspace, artifacts)
            new = replace(new, workspace=noted)
        crash_point("executor.end.before_commit")
        stored = await self._store.change(run, new)
        crash_point("executor.end.after_commit")
        if stored is None:
            invocation.yield_to_new_holder()
            return None
        if notice_id:
            await self._notifier.release(notice_id)
        if new.status is not Status.PENDING:
            ENDED.inc(status=new.status)
            if new.status is not Status.PAUSED and not new.parent_id:
                DURATION.observe(new.updated_at - new.created_at, status=new.status)
            log.info("run_ended", run=run.id, workflow=run.workflow, status=new.status)
        return stored

    async def _close_sub_runs(self, invocation: Invocation, cancel: bool) -> None:
        """Close the books of the sub-runs that no node has entered in this invocation."""
        statuses = [Status.PENDING, Status.RUNNING, *([Status.PAUSED] if cancel else [])]
        for child in await self._store.read(runs.nearest_below, invocation.run.id, statuses):
            if claimed := await self._store.claim_sub_run(child, *[CancelAsked()] * cancel):
                sub_run = invocation.of_sub_run(claimed)
                sub_run.hold_nodes(INTERRUPTED)
                await self.drive(sub_run)

    async def _totals(self, invocation: Invocation) -> bytes:
        run, ledger, shipper = invocation.run, self._delivery.ledger, self._delivery.shipper

        async def ask() -> bytes:
            last = invocation.journal.last_sequence
            expected = [ExpectedEvents(run_id=run.id, invocation=1, last_sequence=last)]
            await shipper.flush()
            if invocation.has_history or shipper.has_set_aside:
                expected = await ledger.drain(run)
            totals = await ledger.final_usage(run.id, expected)
            metadata = RunMetadata(usage=totals.usage, completed_usage=totals.completed_usage)
            return metadata.SerializeToString()

        return await self._delivery.accounting.retry_until_available(ask, RuntallyError)

    async def _let_go(self, invocation: Invocation) -> None:
        stop = invocation.ownership.stopped
        assert stop
        with suppress(TimeoutError, RuntallyError):
            async with asyncio.timeout(_PARTING_SECONDS):
                if stop.reason is StopReason.LEASE_LOST:
                    log.warning("run_lost", run=invocation.run.id, reason=stop.detail)
                    await invocation.journal.commit()
                else:
                    # A request to cancel stays in the database, for the next holder to act on.
                    run = replace(invocation.run, cancel_requested=False)
                    await self._finish(invocation, run, Finished(NOT_STARTED, hand_over=True))
