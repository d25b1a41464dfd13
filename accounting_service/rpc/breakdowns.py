"""GetRunBreakdown: a run's totals, split in ways that add up."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from sqlalchemy import Connection

from accounting_service.ledger.counting import count
from accounting_service.ledger.runs import (
    Run,
    awaits_events,
    last_closed_invocation,
    missing_events,
)
from accounting_service.ledger.sums import (
    NOTHING,
    UNKNOWN,
    Fate,
    Sum,
    add_to,
    to_totals,
)
from accounting_service.rpc.totals import find_tree
from accounting_service.store import nodes
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1 import spend_pb2

MAX_UNPRICED_NAMES = 500


def run_breakdown(
    connection: Connection, request: pb.GetRunBreakdownRequest
) -> pb.GetRunBreakdownResponse:
    root = request.run_id
    tree = find_tree(connection, root, request.expected)
    last_closed = {run_id: last_closed_invocation(run) for run_id, run in tree.items()}
    started_by = _starting_nodes(root, tree)
    invocations = tree[root].invocations if root in tree else {}
    numbers = sorted(invocations) or [1]
    later_starts = list(accumulate((invocations[n].first_time for n in numbers[1:]), max))

    by_node: dict[str, Sum] = {}
    by_model: dict[str, Sum] = {}
    by_invocation: dict[int, Sum] = {}
    by_fate: dict[Fate, Sum] = {}
    unpriced = set()
    for (run_id, node_id, _), _, node in nodes.pages_of_runs(connection, tree):
        for attempt in node.attempts:
            figure = count(attempt, last_closed[run_id])
            invocation = attempt.invocation
            if run_id != root:
                invocation = numbers[bisect_right(later_starts, attempt.started_at)]
            for line in figure.lines:
                add_to(by_node, started_by.get(run_id, node_id), line.amount)
                add_to(by_model, line.model, line.amount)
                add_to(by_invocation, invocation, line.amount)
                add_to(by_fate, figure.fate, line.amount)
                unpriced.add(line.unpriced)

    in_doubt = missing_events(tree, request.expected) or awaits_events(tree.values())
    doubt = UNKNOWN if in_doubt else NOTHING
    response = pb.GetRunBreakdownResponse(
        waste=waste_of(by_fate, doubt), unpriced=unpriced_names(unpriced)
    )
    _fill(response.by_node, by_node, doubt)
    _fill(response.by_model, by_model, doubt)
    _fill(response.by_invocation, by_invocation, doubt)
    return response


def _starting_nodes(root: str, tree: Mapping[str, Run]) -> dict[str, str]:
    """The node of the root that each descendant counts under. The tree has parents first."""
    started_by: dict[str, str] = {}
    for run_id, run in tree.items():
        if run_id != root:
            origin = run.origin
            started_by[run_id] = started_by.get(origin.parent_run_id, origin.parent_node_id)
    return started_by


def _fill(totals: Any, sums: Mapping[Any, Sum], doubt: Sum) -> None:
    for key, amount in sums.items():
        totals[key].CopyFrom(to_totals(amount + doubt))


def waste_of(by_fate: Mapping[Fate, Sum], doubt: Sum = NOTHING) -> spend_pb2.Waste:
    failed, superseded, repeated = (
        by_fate.get(fate, NOTHING) + doubt for fate in (Fate.FAILED, Fate.SUPERSEDED, Fate.REPEATED)
    )
    return spend_pb2.Waste(
        failed=to_totals(failed),
        superseded=to_totals(superseded),
        repeated=to_totals(repeated),
        total=to_totals(failed + superseded + repeated),
    )


def unpriced_names(unpriced: Iterable[str]) -> list[str]:
    return sorted(set(unpriced) - {""})[:MAX_UNPRICED_NAMES]
