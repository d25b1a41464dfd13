"""Runs Work nodes: each waits its turn, and is then tried until an outcome stands."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from executor_service.delivery.shipper import Shipper
from executor_service.engine.attempts import LiveAttempt
from executor_service.engine.budgets import BudgetKeeper
from executor_service.engine.invocation import Invocation
from executor_service.engine.lease import Lease
from executor_service.engine.node_events import NodeEvents
from executor_service.graph.continuing import SESSION_IS_GONE, how_to_begin, time_to_try_again
from executor_service.graph.failures import FailureKind
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Continuation, Node, Step, Work
from executor_service.graph.outcomes import (
    NOT_STARTED,
    Completed,
    Ended,
    Failed,
    Paused,
    PauseKind,
    Stopped,
    StopReason,
    failure_of,
)
from executor_service.graph.recovery import AttemptNote, Recorded, note_at_end
from executor_service.graph.retries import retry_delay_seconds
from executor_service.graph.work_units import WorkUnits
from executor_service.launchers.attempts import failure_from
from executor_service.launchers.interface import Host, HostedAttempt, Order, Tried
from executor_service.nodes.checkout_guard import Turn, turns_in
from executor_service.processes.stopping import Stoppable, StopScope
from executor_service.workspaces.snapshots import SnapshotTaker
from service_kit.errors import RuntallyError


class Supervision(Struct, frozen=True):
    """What watches over all the attempts of an executor."""

    lease: Lease
    shipper: Shipper


class Beginning(Struct, frozen=True):
    """What a walk knows of a node that it is about to run."""

    fingerprint: str
    record: Recorded | None
    # Gives a hash of the results that it needs.
    inputs: Callable[[], str]


class WorkRunner:
    def __init__(
        self,
        invocation: Invocation,
        supervision: Supervision,
        budgets: BudgetKeeper,
        host: Host,
        snapshots: SnapshotTaker,
        max_parallel: int,
        units: WorkUnits,
    ) -> None:
        self._invocation = invocation
        self._supervision = supervision
        self._budgets = budgets
        self._host = host
        self._snapshots = snapshots
        self._parallel = asyncio.Semaphore(max_parallel)
        self._units = units
        self._turns = turns_in(invocation.workspace.directory, invocation.top.run.id)

    async def run(
        self, node: Node, events: NodeEvents, step: Step, scope: StopScope, begin: Beginning
    ) -> Tried | Paused:
        """Returns Paused if the next attempt may not begin now."""
        work, recovery = node.action, self._invocation.run.resume_state.recovery
        assert isinstance(work, Work)
        note = AttemptNote(begin.fingerprint, ask_first=not node.rerun_uncertain)
        if work.asks:
            with suppress(RuntallyError):  # The attempt fails with the same error.
                note = replace(note, call=short_hash(begin.inputs(), work.asks(step)))
        record = begin.record
        if record and record.note.retry_at and record.invocation >= recovery.resumed_in:
            if record.note.retry_at > time.time() and record.outcome:
                return _provider_pause(events, record.outcome, record.note.retry_at)
            note = replace(note, since=record.note.since)
        last, tries = record and record.last_sent, 0
        way = how_to_begin(last, note.call, recovery) if work.asks else ""
        while tried := await self._try(
            node, work, events, step, scope, note := self._units.number(note), way
        ):
            attempt, outcome = tried
            if isinstance(outcome, Completed):
                attempt.end(outcome, note)
                return outcome
            is_lost = isinstance(outcome, Failed) and outcome.kind is FailureKind.SESSION_LOST
            if is_lost and isinstance(way, Continuation):
                attempt.end(outcome, replace(note, will_retry=True))
                way = SESSION_IS_GONE
                continue
            tries, now = tries + 1, time.time()
            if attempt.spending.has_counts or not note.since:
                note = replace(note, since=now)
            delay = retry_delay_seconds(
                work.retry, tries, outcome, now, is_model_call=bool(work.provider)
            )
            if delay is None:
                return self._end(attempt, outcome, note)
            attempt.end(outcome, replace(note, will_retry=True))
            events.record_usage(attempt.number, (), activity=f"trying again in {delay:.0f} s")
            if work.asks and attempt.spending.sent:
                continued = way.session_id if isinstance(way, Continuation) else ""
                session_id = attempt.spending.session_id or continued
                last = Recorded(outcome, events.invocation, note, session_id=session_id)
                way = how_to_begin(last, note.call, recovery)
            with Stoppable(scope):
                await asyncio.sleep(delay)
        return NOT_STARTED

    def _end(self, attempt: LiveAttempt, outcome: Tried, note: AttemptNote) -> Tried | Paused:
        work = attempt.work
        if isinstance(outcome, Stopped) and outcome.reason is StopReason.SHUTDOWN:
            # A model call was stopped in good order, so another executor may go on with it.
            attempt.end(outcome, replace(note, ask_first=note.ask_first and not work.provider))
            return NOT_STARTED
        if isinstance(outcome, Failed) and (
            at := time_to_try_again(outcome, work.retry, note.since, time.time())
        ):
            attempt.end(outcome, replace(note, will_retry=True, retry_at=at))
            return _provider_pause(attempt.events, outcome, at)
        attempt.end(outcome, note_at_end(note, outcome, self._invocation.nodes.stopped))
        return outcome

    async def _try(
        self,
        node: Node,
        work: Work,
        events: NodeEvents,
        step: Step,
        scope: StopScope,
        note: AttemptNote,
        way: Continuation | str,
    ) -> tuple[LiveAttempt, Tried] | None:
        invocation, supervision = self._invocation, self._supervision
        if scope.stopped or not invocation.may_start_nodes:
            return None
        attempt: LiveAttempt | None = None
        outcome: Tried | None = None
        with Stoppable(scope) as block:
            async with Turn(self._turns, work.guards_checkout), self._parallel, invocation.slot:
                if work.provider or supervision.shipper.is_full:
                    await self._get_ready(work)
                await self._snapshots.before(node, events.iteration, note.fingerprint)
                if invocation.may_start_nodes and not block.stopped:
                    events.record_start(node, note, way)
                    on_usage = self._budgets.usage_changed
                    attempt = LiveAttempt(events, events.attempt, work, block, on_usage)
                    hosted = self._host.attempt(
                        node, step, _order(events, way), block, attempt.record
                    )
                    with self._snapshots.during(node, events.iteration, note.fingerprint):
                        outcome = self._units.refusal(note) or await self._perform(attempt, hosted)
                    # After a freeze, the watchdog's doing is not the node's failure.
                    supervision.lease.check()
        if attempt is None:
            return None
        outcome, attempt.spending = await hosted.finish(outcome)
        if work.provider and isinstance(outcome, Completed):
            await self._budgets.note_answer(attempt)
        return attempt, outcome

    async def _get_ready(self, work: Work) -> None:
        """What has to come first, and does not count against the node's time limit."""
        while self._supervision.shipper.is_full:
            await self._supervision.shipper.flush()
        if work.provider:
            with suppress(RuntallyError):  # The attempt fails with the same error.
                await self._host.errands.load_driver(work.provider)

    async def _perform(self, attempt: LiveAttempt, hosted: HostedAttempt) -> Tried:
        budgets = self._budgets
        try:
            await self._invocation.journal.commit()
            if budgets.apply_to(attempt.work):
                await budgets.admit(attempt)
            self._supervision.lease.check()
            return attempt.block.stopped or await hosted.run()
        except Exception as error:
            return failure_from(error)
        finally:
            budgets.forget(attempt)


def _order(events: NodeEvents, way: Continuation | str) -> Order:
    continues = way if isinstance(way, Continuation) else None
    return Order(events.node_id, events.iteration, events.invocation, events.attempt, continues)


def _provider_pause(events: NodeEvents, failure: Ended, until: float) -> Paused:
    reason = f"node {events.node_id} waits for its provider: {failure_of(failure)}"
    return Paused(reason, PauseKind.QUOTA, until=until)
