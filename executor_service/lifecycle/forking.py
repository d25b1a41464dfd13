"""The results that a fork takes from the run that it was made of."""

from msgspec.structs import replace

from executor_service.graph.outcomes import Completed, Failed, Skipped, Stopped
from executor_service.graph.recovery import Snapshot
from executor_service.lifecycle.run import Fork
from service_kit.errors import FailedPrecondition
from service_kit.masking import reveal


def results_to_take(
    fork: Fork, original: Snapshot, own: Snapshot
) -> dict[str, Completed | Failed | Stopped]:
    """By node id, those that the fork has not yet recorded as its own."""
    taken: dict[str, Completed | Failed | Stopped] = {}
    for node_id, invocation in fork.taken.items():
        record = original.records.get((node_id, ""))
        outcome = record.outcome if record else None
        if isinstance(outcome, Skipped) or (node_id, "") in own.records:
            continue
        if isinstance(outcome, Completed):
            text = reveal(outcome.output)
            for old, new in fork.moved.items():
                text = text and text.replace(old, new)
            outcome = None if text is None else replace(outcome, output=text)
        if not (outcome and record and record.invocation == invocation):
            raise FailedPrecondition(f"run {fork.run_id} no longer has the result of {node_id}")
        taken[node_id] = outcome
    return taken
