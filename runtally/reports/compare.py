"""Runs side by side. An incomplete figure is unknown here, and so never the cheaper one."""

import time
from collections.abc import Callable, Mapping, Sequence
from decimal import MAX_PREC, Decimal, localcontext
from typing import TypeVar

from runtally.reports import figures
from runtally.reports.changes import changes_in_words, changes_json
from runtally.reports.figures import LEGS, UNKNOWN
from runtally.reports.plain_text import one_line
from runtally.reports.run_json import Json, breakdown_json, keyed_json
from runtally.reports.run_times import seconds_taken
from runtally.reports.run_view import NOTHING_SPENT, RunView, add_totals, short_id, top_level_id
from runtally.reports.tables import LEG_TITLES, NO_KEY, Document, Table, reported_legs
from runtally_api.accounting.v1.usage_pb2 import Totals

T = TypeVar("T")

_RESULT_WIDTH = 40


def cost_difference(usage: Totals, baseline: Totals) -> Decimal | None:
    cost, base = figures.exact_cost(usage), figures.exact_cost(baseline)
    with localcontext(prec=MAX_PREC):
        return None if cost is None or base is None else (cost - base).normalize()


def nodes_left_out(views: Sequence[RunView]) -> list[str]:
    """Those that a fork took at no cost, which would make it look cheaper than it is."""
    if len({view.run.workflow for view in views}) > 1:
        return []
    taken = {
        name
        for view in views
        for name in view.run.taken_node_ids
        if name in view.nodes and not _has_spent(view, name)
    }
    return sorted(name for name in taken if any(_has_spent(view, name) for view in views))


def _has_spent(view: RunView, node_id: str) -> bool:
    node = view.nodes.get(node_id)
    return node is not None and bool(node.usage.input_tokens or figures.cost_of(node.usage))


def _compared(views: Sequence[RunView]) -> list[Totals]:
    """What each run spent on the nodes that are compared."""
    left_out = nodes_left_out(views)

    def of(view: RunView) -> Totals:
        if not (left_out and figures.is_exact(view.usage)):
            return view.usage
        spent = view.breakdown.by_node.items()
        rest = [usage for name, usage in spent if top_level_id(name, view.nodes) not in left_out]
        return add_totals(rest) if rest else NOTHING_SPENT

    return [of(view) for view in views]


def cheapest(views: Sequence[RunView]) -> list[RunView]:
    """The runs that cost the least. Empty unless every cost is exact."""
    costs = [cost for usage in _compared(views) if (cost := figures.exact_cost(usage)) is not None]
    if len(costs) < len(views):
        return []
    return [view for view, cost in zip(views, costs, strict=True) if cost == min(costs)]


def comparison_json(views: Sequence[RunView]) -> Json:
    least, compared = cheapest(views), _compared(views)
    return {
        "runs": [
            {
                "run_id": view.run.run_id,
                "workflow": view.run.workflow,
                "status": view.status,
                "seconds": seconds_taken(view.run, time.time()),
                "seconds_by_node": view.seconds_by_node,
                "result": view.result or None,
                "changes": changes_json(view.changes) if view.changes else None,
                "usage": figures.totals_json(view.usage),
                "completed_usage": figures.totals_json(view.completed_usage),
                "difference": _difference_json(usage, compared[0]),
                **breakdown_json(view),
                "by_node": keyed_json(_by_node(view)),
            }
            for view, usage in zip(views, compared, strict=True)
        ],
        "nodes_left_out": nodes_left_out(views),
        "cheapest": least[0].run.run_id if len(least) == 1 else None,
    }


def comparison(views: Sequence[RunView]) -> Document:
    def row(name: str, cell: Callable[[RunView], object]) -> list[str]:
        return [name, *(str(cell(view)) for view in views)]

    usages, compared = [view.usage for view in views], _compared(views)
    left_out = one_line(", ".join(nodes_left_out(views)))
    rows = [
        row("Workflow", lambda view: view.run.workflow),
        row("Status", lambda view: view.status),
        row("Result", lambda view: one_line(view.result, _RESULT_WIDTH) or "-"),
        row("Changes", lambda view: changes_in_words(view.changes) if view.changes else "-"),
        row("Duration", lambda view: figures.duration(seconds_taken(view.run, time.time()))),
        row("Invocations", lambda view: view.run.invocation),
        row("Calls", lambda view: f"{len(view.calls):,}"),
        row("Stopped calls", lambda view: f"{len(view.stopped_calls):,}"),
        *(
            [LEG_TITLES[leg], *(figures.tokens(usage, leg) for usage in usages)]
            for leg in reported_legs(usages)
        ),
        row("Cache hit rate", lambda view: figures.cache_hit_rate(view.usage)),
        row("Cost", lambda view: figures.marked_cost(view.usage)),
        row("Completed work", lambda view: figures.marked_cost(view.completed_usage)),
        row("Thrown away", lambda view: figures.marked_cost(view.breakdown.waste.total)),
        *([["Nodes that all ran", *map(figures.marked_cost, compared)]] if left_out else []),
        ["Against the first", "", *(_change(usage, compared[0]) for usage in compared[1:])],
    ]
    names = [short_id(view.run.run_id) for view in views]
    right = range(1, len(views) + 1)
    by_node = _rows([_by_node(view) for view in views], figures.marked_cost)
    by_model = _rows([view.breakdown.by_model for view in views], figures.marked_cost)
    times = _rows([view.seconds_by_node for view in views], figures.duration)
    exact = all(map(figures.is_exact, usages))
    notes = [_verdict(views)]
    if left_out:
        notes.append(f"The comparison leaves out what a fork took at no cost: {left_out}.")
    return Document(
        "Runs compared",
        [],
        [
            Table("Totals", ["Run", *names], rows, right),
            Table("Cost by node", ["Node", *names], by_node, right),
            Table("Time by node", ["Node", *names], times, right),
            Table("Cost by model", ["Model", *names], by_model, right),
        ],
        [*notes, *([] if exact else [figures.LEGEND]), figures.LIST_PRICES],
    )


def _by_node(view: RunView) -> dict[str, Totals]:
    return {node_id: node.usage for node_id, node in view.nodes.items()}


def _rows(splits: Sequence[Mapping[str, T]], in_words: Callable[[T], str]) -> list[list[str]]:
    keys = dict.fromkeys(key for split in splits for key in split)
    return [
        [key or NO_KEY, *(in_words(split[key]) if key in split else "-" for split in splits)]
        for key in keys
    ]


def _difference_json(usage: Totals, baseline: Totals) -> Json:
    counted = usage.complete and baseline.complete
    cost = cost_difference(usage, baseline)
    return {
        leg: getattr(usage, leg) - getattr(baseline, leg) if counted else None for leg in LEGS[:2]
    } | {"cost_usd": None if cost is None else f"{cost:f}"}


def _change(usage: Totals, baseline: Totals) -> str:
    difference = cost_difference(usage, baseline)
    if difference is None:
        return UNKNOWN
    if not difference:
        return "the same"
    sign, base = "+" if difference > 0 else "-", figures.cost_of(baseline)
    share = f" ({sign}{figures.Ratio(abs(difference), base, exact=True)})" if base else ""
    return f"{sign}{figures.dollars(abs(difference))}{share}"


def _verdict(views: Sequence[RunView]) -> str:
    least = cheapest(views)
    if not least:
        short = [short_id(v.run.run_id) for v in views if figures.exact_cost(v.usage) is None]
        return f"Which run cost least is unknown: no exact cost for {', '.join(short)}."
    names = ", ".join(f"{short_id(view.run.run_id)} ({view.status})" for view in least)
    return f"Lowest cost: {names}."
