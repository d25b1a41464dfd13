"""GetRunUsage, FindLostEvents and ListRecordedRuns, which read only the runs' own rows."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from sqlalchemy import Connection

from accounting_service.ledger.names import MAX_RUN_ID_BYTES, check_id, check_run_id, tidy_name
from accounting_service.ledger.periods import to_timestamp
from accounting_service.ledger.questions import RUN_KEYS, Filters, matches, read_filters
from accounting_service.ledger.runs import (
    Run,
    has_gap,
    missing_events,
    started_at,
    traits_of,
    trees_of,
    usage_of,
)
from accounting_service.ledger.sums import Fate, to_totals
from accounting_service.store import events, runs
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1.usage_pb2 import ExpectedEvents
from service_kit.errors import InvalidArgument, NotFound
from service_kit.paging import decode_page_token, fill_page, page_size

MAX_BATCH = 1000
MAX_UINT32 = 2**32 - 1


def find_tree(
    connection: Connection, run_id: str, expected: Sequence[ExpectedEvents] = ()
) -> dict[str, Run]:
    """A run and its descendants, parents first."""
    return _known(find_trees(connection, [run_id])[run_id], run_id, expected)


def find_trees(connection: Connection, run_ids: Iterable[str]) -> dict[str, dict[str, Run]]:
    """The tree of a run that is not known is empty."""
    roots = set(map(check_run_id, run_ids))
    return dict(trees_of(roots, runs.load_with_descendants(connection, roots)))


def _known(tree: dict[str, Run], run_id: str, expected: Sequence[ExpectedEvents]) -> dict[str, Run]:
    if not tree and not expected:
        raise NotFound(f"no events are recorded for run {run_id}")
    return tree


def run_usage(
    connection: Connection, run_id: str, expected: Sequence[ExpectedEvents]
) -> pb.GetRunUsageResponse:
    return _usage(find_tree(connection, run_id, expected), run_id, expected)


def usage_of_runs(
    connection: Connection, requests: Sequence[pb.GetRunUsageRequest]
) -> pb.BatchGetRunUsageResponse:
    if len(requests) > MAX_BATCH:
        raise InvalidArgument(f"a batch may ask about {MAX_BATCH} runs, not {len(requests)}")
    asked = [(request.run_id, request.expected[:]) for request in requests]
    trees = find_trees(connection, (run_id for run_id, _ in asked))
    return pb.BatchGetRunUsageResponse(
        responses=[
            _usage(_known(trees[run_id], run_id, expected), run_id, expected)
            for run_id, expected in asked
        ]
    )


def _usage(
    tree: Mapping[str, Run], run_id: str, expected: Sequence[ExpectedEvents]
) -> pb.GetRunUsageResponse:
    missing = missing_events(tree, expected)
    amount = usage_of(tree.values(), missing=missing)
    usage = own_usage = to_totals(amount)
    if tree.keys() != {run_id} or missing:
        own = {run_id: tree[run_id]} if run_id in tree else {}
        own_missing = missing_events(own, [each for each in expected if each.run_id == run_id])
        own_usage = to_totals(usage_of(own.values(), missing=own_missing))
    completed = usage_of(tree.values(), (Fate.COMPLETED, Fate.REPEATED), missing)
    return pb.GetRunUsageResponse(
        usage=usage,
        completed_usage=usage if completed == amount else to_totals(completed),
        missing_events=min(missing, MAX_UINT32),
        own_usage=own_usage,
        voided=any(run.voided for run in tree.values()),
    )


def find_lost_events(
    connection: Connection, acknowledged: Sequence[ExpectedEvents]
) -> pb.FindLostEventsResponse:
    if len(acknowledged) > MAX_BATCH:
        raise InvalidArgument(f"ask about {MAX_BATCH} invocations at most, not {len(acknowledged)}")
    stored = runs.load(connection, {check_run_id(each.run_id) for each in acknowledged})
    # Only an invocation that ends too early, or has a gap, can lack the event.
    doubtful = {}
    for each in acknowledged:
        run = stored.get(each.run_id, Run())
        invocation = run.invocations.get(each.invocation)
        last = invocation.last_sequence if invocation else 0
        if last < each.last_sequence or has_gap(run, each.invocation):
            doubtful[each.run_id, each.invocation, each.last_sequence] = each
    found = events.find(connection, doubtful)
    return pb.FindLostEventsResponse(lost=[doubtful[key] for key in doubtful if key not in found])


def list_runs(
    connection: Connection, request: pb.ListRecordedRunsRequest, only_team: str | None
) -> pb.ListRecordedRunsResponse:
    size = page_size(request.page_size, default=100, maximum=1000)
    prefix = check_id("run_id_prefix", request.run_id_prefix, MAX_RUN_ID_BYTES, required=False)
    before = decode_page_token(request.page_token, int, str)
    parent = check_id("parent_run_id", request.parent_run_id, MAX_RUN_ID_BYTES, required=False)
    filters = read_filters(request.where, (*RUN_KEYS, "run"))
    named = {"workflow": tidy_name(request.workflow), "status": tidy_name(request.status)}
    searched = {key: {value} for key, value in {**named, "team": only_team}.items() if value}
    for key in ("run", "source", "workflow"):
        if values := filters.pop(key, None):
            searched[key] = searched.get(key, values) & values
    newest = runs.newest_first(
        connection, before, prefix, parent, request.include_sub_runs, searched
    )
    listed = dict(
        islice((each for each in newest if _matches(request, filters, each[1])), size + 1)
    )
    found = dict(listed)
    runs.add_descendants(connection, found, listed)

    response = pb.ListRecordedRunsResponse()
    items = (
        ((started_at(tree[run_id]), run_id), _recorded_run(run_id, tree))
        for run_id, tree in trees_of(listed, found)
    )
    response.next_page_token = fill_page(response.runs, items, size)
    return response


def _matches(request: pb.ListRecordedRunsRequest, filters: Filters, run: Run) -> bool:
    if request.HasField("sessions") and run.is_session != request.sessions:
        return False
    # All of a session that runtally drove counts in another run.
    if run.is_session and not run.sums and not request.run_id_prefix:
        return False
    if filters and not matches(dict(traits_of(run.origin)), filters):
        return False
    if not request.label_key:
        return True
    value = run.origin.labels.get(tidy_name(request.label_key))
    return value is not None and tidy_name(request.label_value) in ("", value)


def _recorded_run(run_id: str, tree: Mapping[str, Run]) -> pb.RecordedRun:
    run = tree[run_id]
    latest = max(run.invocations)
    return pb.RecordedRun(
        run_id=run_id,
        workflow=run.origin.workflow,
        labels=run.origin.labels,
        parent_run_id=run.origin.parent_run_id,
        parent_node_id=run.origin.parent_node_id,
        source=run.origin.source,
        project=run.origin.project,
        user=run.origin.user,
        status=run.invocations[latest].status,
        error=run.invocations[latest].error,
        invocation=latest,
        started_at=to_timestamp(started_at(run)),
        updated_at=to_timestamp(max(each.last_time for each in run.invocations.values())),
        usage=to_totals(usage_of(tree.values(), missing=missing_events(tree, ()))),
    )
