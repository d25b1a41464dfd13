"""What an invocation takes over from those before it."""

from functools import partial

from executor_service.delivery.ledger import Snapshot
from executor_service.engine.invocation import Invocation
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.usage_file import UsageFile
from executor_service.graph.recovery import needs_a_person
from executor_service.store.run import Run
from service_kit.errors import RuntallyError

_NODES_NAMED = 5


def lost_events_reason(run: Run, snapshot: Snapshot | None) -> str | None:
    """Why the run must not go on unasked. The top-level run answers for its whole tree."""
    if run.parent_id or not snapshot or snapshot.missing_events <= run.course.accepted_missing:
        return None
    return (
        f"accounting lacks {snapshot.missing_events} of this run's events, as after restoring an "
        "old backup or with the wrong database; restore them, or accept paying for the lost "
        f"nodes again with `runtally resume {run.id} --force`"
    )


async def restore(invocation: Invocation) -> str | None:
    """Load the recorded results. Returns why no node may start, if one was left in flight."""
    plant, run = invocation.plant, invocation.run
    if run.invocation == 1:
        return None
    if invocation.snapshot is None:
        read = partial(plant.ledger.snapshot, run)
        invocation.snapshot = await plant.accounting.retry_until_available(read, RuntallyError)
    invocation.records = invocation.snapshot.records
    in_flight = []
    for (node_id, iteration), record in invocation.records.items():
        if record.outcome is None:
            _report_usage_files(invocation, node_id, iteration, record.invocation)
        if needs_a_person(record, invocation.recovery):
            in_flight.append(f"{node_id} (iteration {iteration})" if iteration else node_id)
    if not in_flight:
        return None
    invocation.settle_only = True
    names = ", ".join(in_flight[:_NODES_NAMED]) + ", ..." * (len(in_flight) > _NODES_NAMED)
    return (
        f"its executor stopped with work in flight, which may have had effects: {names}; "
        f"`runtally resume {run.root_id}` runs that again"
    )


def _report_usage_files(invocation: Invocation, node_id: str, iteration: str, dead: int) -> None:
    """A script may have reported usage that its executor did not live to read."""
    site = NodeEvents(invocation.journal, node_id, iteration)
    for attempt, path in invocation.folders.usage_files(node_id, iteration, dead).items():
        if responses := list(UsageFile(path).read_rest()):
            site.record_usage(attempt, responses, of_invocation=dead)
