"""Runs a Work node: waits its turn, then tries it until an outcome stands."""

import asyncio
from contextlib import suppress

from executor_service.engine.attempts import LiveAttempt
from executor_service.engine.invocation import Invocation
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.stopping import Stoppable, StopScope
from executor_service.graph.contexts import Step
from executor_service.graph.model import Node, Work
from executor_service.graph.outcomes import Completed, Failed, Paused, Stopped
from executor_service.graph.recovery import ASK_BEFORE_RERUN, INTERRUPTIONS
from executor_service.graph.retries import retry_delay_seconds
from executor_service.processes.trees import end_processes
from executor_service.providers import get_provider
from service_kit.errors import RuntallyError
from service_kit.logs import get_logger

log = get_logger(__name__)

NOT_STARTED = Paused("it was not started")


def failure_from(error: Exception) -> Failed:
    """Call while handling `error`."""
    if isinstance(error, RuntallyError | OSError):
        return Failed(str(error))
    log.exception("unexpected_error")
    return Failed(f"internal error: {error!r}")


async def run_work(
    invocation: Invocation,
    node: Node,
    site: NodeEvents,
    step: Step,
    scope: StopScope,
    fingerprint: str,
) -> Completed | Failed | Stopped | Paused:
    """Returns Paused if the run, or the scope, does not let the next attempt begin."""
    work = node.action
    assert isinstance(work, Work)
    in_flight = "" if node.rerun_uncertain else ASK_BEFORE_RERUN
    while not (invocation.holding or scope.stopped):
        attempt: LiveAttempt | None = None
        outcome: Completed | Failed | Stopped | None = None
        with Stoppable(scope) as guard:
            async with invocation.parallel, invocation.seat:
                if work.provider or invocation.plant.shipper.is_full:
                    await _get_ready(invocation, work)
                if not (invocation.holding or guard.stopped):
                    site.record_start(node, in_flight)
                    attempt = LiveAttempt(
                        site,
                        work,
                        guard,
                        invocation.folders,
                        invocation.plant.watchdog,
                        invocation.budgets.usage_changed,
                    )
                    outcome = await _perform(invocation, attempt, step)
                    # After a freeze, the watchdog's doing is not the node's failure.
                    invocation.plant.check_lease()
        if attempt is None:
            break
        if guard.stopped and (guard.interrupted or not isinstance(outcome, Completed)):
            outcome = guard.stopped
            if attempt.mark:
                await end_processes(attempt.mark)
        assert outcome is not None
        if work.provider and isinstance(outcome, Completed):
            invocation.budgets.note_answer(attempt)
        delay = retry_delay_seconds(work.retry, site.attempt, outcome)
        if isinstance(outcome, Stopped) and outcome.reason in INTERRUPTIONS:
            attempt.end(outcome, in_flight if attempt.sent else "")
        else:
            # With no fingerprint, a try that is to be repeated is never taken as the last word.
            attempt.end(outcome, fingerprint if delay is None else "")
        if delay is None:
            return outcome
        with Stoppable(scope):
            await asyncio.sleep(delay)
    return NOT_STARTED


async def _get_ready(invocation: Invocation, work: Work) -> None:
    """What has to come first, and does not count against the node's time limit."""
    while invocation.plant.shipper.is_full:
        await invocation.plant.shipper.flush()
    if work.provider:
        with suppress(ImportError):  # The call itself says what to install.
            await asyncio.to_thread(get_provider(work.provider).load_driver)


async def _perform(
    invocation: Invocation, attempt: LiveAttempt, step: Step
) -> Completed | Failed | Stopped:
    sweeper, budgets = invocation.plant.sweeper, invocation.budgets
    try:
        await invocation.journal.commit()
        if budgets.apply_to(attempt.work):
            await budgets.admit(attempt)
        invocation.plant.check_lease()
        if attempt.block.stopped:
            return attempt.block.stopped
        sweeper.add(attempt)
        return await attempt.work.run(step, attempt)
    except Exception as error:
        if attempt.sent and attempt.work.provider:
            attempt.mark_short()
        return failure_from(error)
    finally:
        sweeper.discard(attempt)
        budgets.forget(attempt)
