"""Takes one invocation from its claim to its one terminal write."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from executor_service.delivery.events import brief
from executor_service.delivery.run_writer import Change
from executor_service.engine.invocation import CANCELLED, Invocation, NodesView
from executor_service.engine.restoring import lost_events_reason, restore
from executor_service.engine.stopping import Stoppable
from executor_service.engine.walk import Walk
from executor_service.engine.work import NOT_STARTED, failure_from
from executor_service.graph.contexts import Step
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.joins import declared_outcome, first_result, run_failure
from executor_service.graph.outcomes import Cancelled, Ended, Paused, StopReason
from executor_service.store import run as transitions
from executor_service.store import runs
from executor_service.store.run import FINAL, Ending, Run, Status
from executor_service.workspaces.locks import locked
from executor_service.workspaces.model import WorkspaceKind
from executor_service.workspaces.preparing import check_still_there, prepare
from runtally_api.accounting.v1.events_pb2 import Event, InvocationEnded
from runtally_api.accounting.v1.usage_pb2 import ExpectedEvents
from runtally_api.executor.v1.executor_pb2 import RunMetadata
from service_kit.crash_points import crash_point
from service_kit.errors import RuntallyError
from service_kit.logs import get_logger
from service_kit.metrics import Counter

log = get_logger(__name__)

ENDED = Counter("runtally_runs_ended_total", "Runs that ended or paused.", ["status"])

# How long an executor that lets go of a run tries to write what it still has in memory.
_PARTING_SECONDS = 3.0

_Conclusion = tuple[Status, Ending]


async def drive(invocation: Invocation) -> Run | None:
    """Returns the run as it ended, or None if this executor let go of it first."""
    plant, run = invocation.plant, invocation.run
    plant.active[run.id] = invocation
    plant.announce(run.id)
    plant.check_lease()
    stored = None
    try:
        try:
            conclusion = await _execute(invocation)
        except Exception as error:
            conclusion = Status.FAILED, Ending(failure_from(error).error)
        if conclusion and not invocation.tenure.stopped:
            with Stoppable(invocation.tenure):
                stored = await _settle(invocation, *conclusion)
        if stored is None:
            await _let_go(invocation)
        return stored
    finally:
        if plant.active.get(run.id) is invocation:
            del plant.active[run.id]
        invocation.close()
        invocation.done.set_result(stored)
        plant.announce(run.id)


async def _execute(invocation: Invocation) -> _Conclusion | None:
    """None if the run is to go on elsewhere."""
    hold = None
    with Stoppable(invocation.tenure):
        hold = await restore(invocation)
    outcomes: Mapping[str, Ended] | Paused | Cancelled = NOT_STARTED
    if lost := lost_events_reason(invocation.run, invocation.snapshot):
        outcomes = Paused(lost)
    elif not invocation.scope.stopped:
        async with AsyncExitStack() as held:
            with Stoppable(invocation.scope):
                await _move_in(invocation, held)
            if not invocation.scope.stopped:
                step = Step(NodesView(invocation), {}, {})
                walk = Walk(invocation, invocation.workflow.graph, invocation.scope, step)
                outcomes = await walk.run()
    return _conclude(invocation, outcomes, hold)


async def _move_in(invocation: Invocation, held: AsyncExitStack) -> None:
    """Load the workflow, prepare its place, and wait until no other run is changing that."""
    plant, run = invocation.plant, invocation.run
    files = invocation.files = invocation.files or await plant.storage.retry_until_available(
        partial(plant.workflows.files, run.files_digest)
    )
    workflow = invocation.workflow = await plant.workflows.load(files, run.request)
    invocation.parallel = asyncio.Semaphore(run.request.max_parallel or workflow.max_parallel)
    if run.place is None:
        place = await prepare(plant.settings.data_dir, run.id, run.request.workspace, workflow)
        if not await plant.write(Change(run, replace(run, place=place))):
            invocation.yield_to_new_holder()
        invocation.run = replace(run, place=place)
    place, parent = invocation.place, invocation.parent
    invocation.holds_checkout = place.kind is not WorkspaceKind.SHARED
    if parent and place.kind is WorkspaceKind.PARENTS:
        invocation.holds_checkout = parent.holds_checkout
    if invocation.settle_only:
        return
    check_still_there(place)
    if not workflow.mutates_checkout:
        return
    if parent and place.kind is WorkspaceKind.PARENTS:
        await held.enter_async_context(parent.children_turn)
    if place.checkout and not invocation.holds_checkout:
        await _lock_checkout(invocation, Path(place.checkout), held)


async def _lock_checkout(invocation: Invocation, checkout: Path, held: AsyncExitStack) -> None:
    def on_wait() -> None:
        invocation.waiting_for = f"another run that is working in {checkout}"

    name = f"checkout-{short_hash(str(checkout.resolve()))}"
    with invocation.seat.waiting_for_others():
        lock = locked(invocation.plant.settings.data_dir / "locks" / name, on_wait)
        await held.enter_async_context(lock)
    invocation.waiting_for, invocation.holds_checkout = "", True


def _conclude(
    invocation: Invocation, outcomes: Mapping[str, Ended] | Paused | Cancelled, hold: str | None
) -> _Conclusion | None:
    if not isinstance(outcomes, Paused | Cancelled):
        if not invocation.settle_only:
            return _verdict(invocation, outcomes)
        # Had it failed here, the resume meant to recover it would pay for its stopped calls again.
        outcomes = NOT_STARTED
    if isinstance(outcomes, Cancelled):
        return Status.CANCELLED, Ending(outcomes.reason)
    plant, stop = invocation.plant, invocation.scope.stopped
    if invocation.cancelled or (stop and stop.reason is StopReason.CANCELLED):
        return Status.CANCELLED, Ending(CANCELLED.detail)
    if stop and stop.reason is not StopReason.SHUTDOWN:
        return Status.FAILED, Ending(stop.detail)
    if plant.draining and not plant.settings.embedded:
        return None
    if stop or hold or outcomes is NOT_STARTED:
        reason = stop.detail if stop else hold or "its process ended before the run did"
        return Status.PAUSED, Ending(reason)
    return Status.PAUSED, Ending(outcomes.reason, outcomes.gate)


def _verdict(invocation: Invocation, outcomes: Mapping[str, Ended]) -> _Conclusion:
    workflow = invocation.workflow
    failure = run_failure(outcomes)
    if not failure and workflow.evidence_required:
        evidence = invocation.folders.artifacts / "evidence.json"
        failure = None if evidence.exists() else f"evidence is required, but there is no {evidence}"
    node_id, result = first_result(workflow.result_nodes, outcomes)
    outcome = declared_outcome(workflow, result)
    if failure:
        return Status.FAILED, Ending(failure, outcome=outcome)
    invocation.result = result
    return Status.COMPLETED, Ending("", None, outcome, node_id, result.structured)


async def _settle(invocation: Invocation, status: Status, ending: Ending) -> Run | None:
    plant, run, journal = invocation.plant, invocation.run, invocation.journal
    ending = replace(ending, error=brief(ending.error))
    has_history = invocation.has_children or run.invocation > 1
    if has_history:
        await _settle_children(invocation, cancel=status in FINAL)
    journal.add(Event(invocation_ended=InvocationEnded(status=status, error=ending.error)))
    await journal.commit()

    async def ask_totals() -> RunMetadata:
        expected = [
            ExpectedEvents(run_id=run.id, invocation=1, last_sequence=journal.last_sequence)
        ]
        await plant.shipper.flush()
        if has_history or plant.shipper.has_set_aside:
            expected = await plant.ledger.drain(run)
        totals = await plant.ledger.final_usage(run.id, expected)
        return RunMetadata(usage=totals.usage, completed_usage=totals.completed_usage)

    totals = await plant.accounting.retry_until_available(ask_totals, RuntallyError)
    invocation.ending = True
    crash_point("executor.end.before_commit")
    ended = transitions.ended(run, status, ending, totals.SerializeToString(), time.time())
    # If the answer to a commit is lost, the second try finds the run ended by the first.
    stored = await plant.write(Change(run, ended)) or await plant.read(runs.get, run.id)
    crash_point("executor.end.after_commit")
    if stored is None or stored.invocation != run.invocation:
        invocation.yield_to_new_holder()
        return None
    ENDED.inc(status=status)
    log.info("run_ended", run=run.id, workflow=run.workflow, status=status)
    return stored


async def _settle_children(invocation: Invocation, cancel: bool) -> None:
    """Close the books of sub-runs that no node has entered in this invocation."""
    plant = invocation.plant
    statuses = [Status.RUNNING, Status.PAUSED] if cancel else [Status.RUNNING]
    for child in await plant.read(runs.children, invocation.run.id, statuses):
        going_on = transitions.cancelling(child) if cancel else transitions.taken_over(child)
        claimed = transitions.claimed(going_on, plant.holder, time.time())
        if stored := await plant.write(Change(child, claimed)):
            run_child = invocation.run_child
            await drive(Invocation(plant, stored, run_child, parent=invocation, settle_only=True))


async def _let_go(invocation: Invocation) -> None:
    plant, run, stop = invocation.plant, invocation.run, invocation.tenure.stopped
    lost = stop is not None and stop.reason is StopReason.LEASE_LOST
    if stop and lost:
        log.warning("run_lost", run=run.id, reason=stop.detail)
    with suppress(TimeoutError, RuntallyError):
        async with asyncio.timeout(_PARTING_SECONDS):
            if not lost:
                invocation.journal.add(Event(invocation_ended=InvocationEnded(status="pending")))
            await invocation.journal.commit()
            if not lost and invocation.parent is None:
                # It keeps the head of the queue.
                handed_on = transitions.queued(transitions.taken_over(run), run.created_at)
                await plant.writer.write(Change(run, handed_on))
