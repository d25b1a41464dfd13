"""Runs Work nodes: each waits its turn, and is then tried until an outcome stands."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from executor_service.delivery.shipper import Shipper
from executor_service.engine.attempts import AttemptTimer, LiveAttempt
from executor_service.engine.budgets import BudgetKeeper
from executor_service.engine.invocation import Invocation
from executor_service.engine.lease import Lease
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.run_context import LiveRunContext
from executor_service.engine.stopping import Stoppable, StopScope
from executor_service.graph.model import Node, Step, Work
from executor_service.graph.outcomes import (
    NOT_STARTED,
    Completed,
    Failed,
    Paused,
    Stopped,
    StopReason,
)
from executor_service.graph.recovery import AttemptNote
from executor_service.graph.retries import retry_delay_seconds
from executor_service.processes.trees import end_processes
from executor_service.processes.watchdog import Watchdog
from executor_service.providers import get_provider
from service_kit.errors import RuntallyError
from service_kit.logs import get_logger

log = get_logger(__name__)

_Tried = Completed | Failed | Stopped


def failure_from(error: Exception) -> Failed:
    """Call while handling `error`."""
    if isinstance(error, RuntallyError | OSError):
        return Failed(str(error))
    log.exception("unexpected_error")
    return Failed(f"internal error: {error!r}")


@dataclass(frozen=True, slots=True)
class Supervision:
    """What watches over all the attempts of an executor."""

    watchdog: Watchdog
    timer: AttemptTimer
    lease: Lease
    shipper: Shipper


class WorkRunner:
    def __init__(
        self,
        invocation: Invocation,
        supervision: Supervision,
        budgets: BudgetKeeper,
        context: LiveRunContext,
        max_parallel: int,
    ) -> None:
        self._invocation = invocation
        self._supervision = supervision
        self._budgets = budgets
        self._context = context
        self._parallel = asyncio.Semaphore(max_parallel)

    async def run(
        self, node: Node, events: NodeEvents, step: Step, scope: StopScope, fingerprint: str
    ) -> _Tried | Paused:
        """Returns Paused if the run, or the scope, does not let the next attempt begin."""
        work = node.action
        assert isinstance(work, Work)
        note = AttemptNote(fingerprint, ask_first=not node.rerun_uncertain)
        while tried := await self._try(node, work, events, step, scope, note):
            attempt, outcome = tried
            delay = retry_delay_seconds(
                work.retry, events.attempt, outcome, time.time(), is_model_call=bool(work.provider)
            )
            if delay is None:
                attempt.end(outcome, note)
                return outcome
            attempt.end(outcome, replace(note, will_retry=True))
            events.record_usage(attempt.number, (), activity=f"trying again in {delay:.0f} s")
            with Stoppable(scope):
                await asyncio.sleep(delay)
        return NOT_STARTED

    async def _try(
        self,
        node: Node,
        work: Work,
        events: NodeEvents,
        step: Step,
        scope: StopScope,
        note: AttemptNote,
    ) -> tuple[LiveAttempt, _Tried] | None:
        invocation, supervision = self._invocation, self._supervision
        if scope.stopped or not invocation.may_start_nodes:
            return None
        attempt: LiveAttempt | None = None
        outcome: _Tried | None = None
        with Stoppable(scope) as block:
            async with self._parallel, invocation.slot:
                if work.provider or supervision.shipper.is_full:
                    await self._get_ready(work)
                if invocation.may_start_nodes and not block.stopped:
                    events.record_start(node, note)
                    attempt = LiveAttempt(
                        events,
                        work,
                        block,
                        self._context.folders,
                        supervision.watchdog,
                        self._budgets.usage_changed,
                    )
                    outcome = await self._perform(node, attempt, step)
                    # After a freeze, the watchdog's doing is not the node's failure.
                    supervision.lease.check()
        if attempt is None:
            return None
        if block.stopped and not _outlives_stop(outcome, work, block):
            outcome = block.stopped
            if attempt.mark:
                await end_processes(attempt.mark)
        assert outcome is not None
        outcome = await attempt.finish(outcome)
        if work.provider and isinstance(outcome, Completed):
            self._budgets.note_answer(attempt)
        return attempt, outcome

    async def _get_ready(self, work: Work) -> None:
        """What has to come first, and does not count against the node's time limit."""
        while self._supervision.shipper.is_full:
            await self._supervision.shipper.flush()
        if work.provider:
            with suppress(ImportError):  # The call itself says what to install.
                await asyncio.to_thread(get_provider(work.provider).load_driver)

    async def _perform(self, node: Node, attempt: LiveAttempt, step: Step) -> _Tried:
        supervision, budgets = self._supervision, self._budgets
        try:
            await self._invocation.journal.commit()
            if node.kind != "call":
                await asyncio.to_thread(self._context.check_folders, node.kind == "script")
            if budgets.apply_to(attempt.work):
                await budgets.admit(attempt)
            supervision.lease.check()
            if attempt.block.stopped:
                return attempt.block.stopped
            supervision.timer.add(attempt)
            return await attempt.work.run(step, attempt)
        except Exception as error:
            if attempt.sent and attempt.work.provider:
                attempt.mark_short()
            return failure_from(error)
        finally:
            supervision.timer.discard(attempt)
            budgets.forget(attempt)


def _outlives_stop(outcome: _Tried | None, work: Work, block: Stoppable) -> bool:
    """An answer that was paid for in full is kept, unless a check has made it pointless."""
    if not isinstance(outcome, Completed):
        return False
    superseded = block.stopped is not None and block.stopped.reason is StopReason.SUPERSEDED
    return not block.interrupted or (bool(work.provider) and not superseded)
