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
from runtally.reports.run_view import RunView, short_id
from runtally.reports.tables import LEG_TITLES, NO_KEY, Document, Table, reported_legs
from runtally_api.accounting.v1.usage_pb2 import Totals

T = TypeVar("T")

_RESULT_WIDTH = 40


def cost_difference(usage: Totals, baseline: Totals) -> Decimal | None:
    cost, base = figures.exact_cost(usage), figures.exact_cost(baseline)
    with localcontext(prec=MAX_PREC):
        return None if cost is None or base is None else (cost - base).normalize()


def cheapest(views: Sequence[RunView]) -> list[RunView]:
    """The runs that cost the least. Empty unless every cost is exact."""
    costs = [cost for view in views if (cost := figures.exact_cost(view.usage)) is not None]
    if len(costs) < len(views):
        return []
    return [view for view, cost in zip(views, costs, strict=True) if cost == min(costs)]


def comparison_json(views: Sequence[RunView]) -> Json:
    least = cheapest(views)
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
                "difference": _difference_json(view.usage, views[0].usage),
                **breakdown_json(view),
                "by_node": keyed_json(_by_node(view)),
            }
            for view in views
        ],
        "cheapest": least[0].run.run_id if len(least) == 1 else None,
    }


def comparison(views: Sequence[RunView]) -> Document:
    def row(name: str, cell: Callable[[RunView], object]) -> list[str]:
        return [name, *(str(cell(view)) for view in views)]

    usages = [view.usage for view in views]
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
        ["Against the first", "", *(_change(usage, usages[0]) for usage in usages[1:])],
    ]
    names = [short_id(view.run.run_id) for view in views]
    right = range(1, len(views) + 1)
    by_node = _rows([_by_node(view) for view in views], figures.marked_cost)
    by_model = _rows([view.breakdown.by_model for view in views], figures.marked_cost)
    times = _rows([view.seconds_by_node for view in views], figures.duration)
    exact = all(map(figures.is_exact, usages))
    return Document(
        "Runs compared",
        [],
        [
            Table("Totals", ["Run", *names], rows, right),
            Table("Cost by node", ["Node", *names], by_node, right),
            Table("Time by node", ["Node", *names], times, right),
            Table("Cost by model", ["Model", *names], by_model, right),
        ],
        [_verdict(views), *([] if exact else [figures.LEGEND]), figures.LIST_PRICES],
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
        short = [view.run.run_id for view in views if figures.exact_cost(view.usage) is None]
        return f"Which run cost least is unknown: no exact cost for {', '.join(short)}."
    names = ", ".join(f"{view.run.run_id} ({view.status})" for view in least)
    return f"Lowest cost: {names}."
