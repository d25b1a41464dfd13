"""What a run that goes on does with the results that it recorded before."""

from dataclasses import dataclass

from executor_service.graph.model import Node, Work
from executor_service.graph.outcomes import Completed, Ended, Stopped, StopReason

# Stops that say nothing about the node itself: it was in flight, and may have had effects.
INTERRUPTIONS = (StopReason.SHUTDOWN, StopReason.CANCELLED, StopReason.LEASE_LOST)

# The fingerprint of an attempt in flight that must not run again unless a person asks.
ASK_BEFORE_RERUN = "ask"


@dataclass(frozen=True, slots=True)
class Recorded:
    """A node's latest attempt. `outcome` is None if only its start is recorded."""

    outcome: Ended | None
    invocation: int
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Recovery:
    """The invocations from which on each kind of result stands."""

    # A person resumed the run: earlier failures, and attempts left in flight, are tried again.
    resumed_in: int = 0
    # A person resumed it after it failed: earlier timeouts and supersedes are tried again too.
    retried_in: int = 0
    # It was resumed or a gate was answered: `always_run` nodes and failed scripts run again.
    refreshed_in: int = 0


def still_stands(
    record: Recorded, node: Node, fingerprint: str, recovery: Recovery, in_loop: bool
) -> bool:
    """Whether to take the recorded outcome instead of running the node."""
    if record.outcome is None or record.fingerprint.partition(":")[0] != fingerprint:
        return False
    if isinstance(record.outcome, Completed):
        # An iteration that has finished is never paid for again.
        return in_loop or not node.always_run or record.invocation >= recovery.refreshed_in
    if isinstance(record.outcome, Stopped):
        return record.invocation >= recovery.retried_in
    # A gate's answer gives a script another try, but only a resume pays for a model again.
    is_script = isinstance(node.action, Work) and not node.action.provider
    return record.invocation >= (recovery.refreshed_in if is_script else recovery.resumed_in)


def needs_a_person(record: Recorded, recovery: Recovery) -> bool:
    return record.fingerprint == ASK_BEFORE_RERUN and record.invocation >= recovery.resumed_in


def was_superseded(record: Recorded | None) -> bool:
    outcome = record.outcome if record else None
    return isinstance(outcome, Stopped) and outcome.reason is StopReason.SUPERSEDED


def round_of(record: Recorded | None, invocation: int) -> str:
    """Names a control node's round by the invocation in which it began.

    Its fingerprint is recorded as "FINGERPRINT:ROUND". The round goes on until the node completes
    or uses up its iterations, and only bodies and sub-runs of the same round are restored.
    """
    if record is None or isinstance(record.outcome, Completed):
        return str(invocation)
    return record.fingerprint.partition(":")[2] or str(invocation)
