"""GetRunBreakdown and GetSpend: totals split in ways that add up."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from datetime import UTC
from itertools import accumulate
from typing import Any

from sqlalchemy import Connection

from accounting_service.ledger.counting import count
from accounting_service.ledger.names import tidy_name
from accounting_service.ledger.periods import day_of, quarters_between, zone_named
from accounting_service.ledger.runs import (
    Run,
    awaits_events,
    children_by_parent,
    last_closed_invocation,
    missing_events,
    tree_of,
)
from accounting_service.ledger.sums import (
    NOTHING,
    UNKNOWN,
    Fate,
    Sum,
    add_to,
    to_totals,
    total_of,
    without_zeros,
)
from accounting_service.rpc.totals import find_tree
from accounting_service.store import nodes, spend
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1 import spend_pb2
from service_kit.errors import InvalidArgument
from service_kit.paging import decode_page_token, fill_page, page_size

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
    response = pb.GetRunBreakdownResponse(waste=_waste(by_fate, doubt), unpriced=_names(unpriced))
    _fill(response.by_node, by_node, doubt)
    _fill(response.by_model, by_model, doubt)
    _fill(response.by_invocation, by_invocation, doubt)
    return response


def _starting_nodes(root: str, tree: Mapping[str, Run]) -> dict[str, str]:
    """The node of the root that each descendant counts under."""
    started_by: dict[str, str] = {}
    for run_id, run in tree_of(root, tree, children_by_parent(tree)).items():
        if run_id != root:
            origin = run.origin
            started_by[run_id] = started_by.get(origin.parent_run_id, origin.parent_node_id)
    return started_by


def _fill(totals: Any, sums: Mapping[Any, Sum], doubt: Sum) -> None:
    for key, amount in sums.items():
        totals[key].CopyFrom(to_totals(amount + doubt))


def get_spend(
    connection: Connection, request: spend_pb2.GetSpendRequest
) -> spend_pb2.GetSpendResponse:
    by = request.by or spend.MODEL
    size = page_size(request.page_size, default=1000, maximum=10_000)
    (skip,) = decode_page_token(request.page_token, int) or (0,)
    zone = zone_named(request.time_zone)
    window = quarters_between(request.since, request.until, zone)

    sums: dict[tuple[str, Fate], Sum] = {}
    if by == "day":
        for (quarter, fate), amount in spend.by_period(connection, window, zone is UTC).items():
            add_to(sums, (day_of(quarter, zone).isoformat(), fate), amount)
    elif by in (spend.MODEL, spend.WORKFLOW, spend.NODE):
        sums = spend.by_name(connection, by, window)
    elif by.startswith(spend.LABEL) and by != spend.LABEL:
        sums = _by_label(connection, tidy_name(by.removeprefix(spend.LABEL)), window)
    else:
        raise InvalidArgument(f"by is {by[:100]!r}; use model, workflow, node, day or label:KEY")

    rows: dict[str, dict[Fate, Sum]] = {}
    by_fate: dict[Fate, Sum] = {}
    for (key, fate), amount in sums.items():
        rows.setdefault(key, {})[fate] = amount
        add_to(by_fate, fate, amount)
    totals = {key: total_of(row.values()) for key, row in rows.items()}
    keys = sorted(rows)
    if by != "day":
        keys.sort(key=lambda key: (-totals[key].cost, -totals[key].input - totals[key].output))

    response = spend_pb2.GetSpendResponse(
        total=to_totals(total_of(by_fate.values())),
        waste=_waste(by_fate),
        unpriced=_names(name for name, _ in spend.by_name(connection, spend.UNPRICED, window)),
    )
    items = (
        ((n,), spend_pb2.SpendRow(key=key, usage=to_totals(totals[key]), waste=_waste(rows[key])))
        for n, key in enumerate(keys[skip:], skip + 1)
    )
    response.next_page_token = fill_page(response.rows, items, size)
    return response


def _by_label(connection: Connection, label: str, window: range) -> dict[tuple[str, Fate], Sum]:
    """What runs without the label spent is all the rest."""
    labelled = spend.by_name(connection, spend.LABEL + label, window)
    sums = dict(labelled)
    for (_, fate), amount in spend.by_name(connection, spend.MODEL, window).items():
        add_to(sums, ("", fate), amount)
    for (_, fate), amount in labelled.items():
        add_to(sums, ("", fate), -amount)
    return without_zeros(sums)


def _waste(by_fate: Mapping[Fate, Sum], doubt: Sum = NOTHING) -> spend_pb2.Waste:
    failed, superseded, repeated = (
        by_fate.get(fate, NOTHING) + doubt for fate in (Fate.FAILED, Fate.SUPERSEDED, Fate.REPEATED)
    )
    return spend_pb2.Waste(
        failed=to_totals(failed),
        superseded=to_totals(superseded),
        repeated=to_totals(repeated),
        total=to_totals(failed + superseded + repeated),
    )


def _names(unpriced: Iterable[str]) -> list[str]:
    return sorted(set(unpriced) - {""})[:MAX_UNPRICED_NAMES]
