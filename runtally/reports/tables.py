"""The tables of a report, built once and then written as Markdown, terminal text or HTML."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from runtally.reports import figures
from runtally.reports.figures import LEGS, Leg
from runtally.reports.run_view import (
    NOTHING_SPENT,
    RunView,
    call_name,
    call_outcome,
    call_usage,
)
from runtally_api.accounting.v1.spend_pb2 import Waste
from runtally_api.accounting.v1.usage_pb2 import Call, Totals

LEG_TITLES: dict[Leg, str] = {
    "input_tokens": "Input",
    "output_tokens": "Output",
    "cache_read_tokens": "Cache read",
    "cache_write_tokens": "Cache write",
    "reasoning_tokens": "Reasoning",
}
NO_KEY = "(none)"


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The columns that hold figures.
    right: Collection[int] = ()


@dataclass(frozen=True)
class Document:
    title: str
    facts: Sequence[tuple[str, str]]
    tables: Sequence[Table]
    notes: Sequence[str]


def reported_legs(usages: Collection[Totals | None]) -> list[Leg]:
    """Input, output, and the other legs that any of `usages` has tokens in."""
    others = [leg for leg in LEGS[2:] if any(figures.count_of(usage, leg) for usage in usages)]
    return [*LEGS[:2], *others]


def usage_table(
    title: str, key_headers: Sequence[str], items: Iterable[tuple[Sequence[str], Totals | None]]
) -> Table:
    """Each row has its keys, its token counts, its cost, and its mark if it is a lower bound."""
    keyed = list(items)
    legs = reported_legs([usage for _, usage in keyed])
    rows = [
        [
            *keys,
            *("0" if usage == NOTHING_SPENT else figures.tokens(usage, leg) for leg in legs),
            figures.cost(usage),
            figures.mark(usage),
        ]
        for keys, usage in keyed
    ]
    headers = [*key_headers, *(LEG_TITLES[leg] for leg in legs), "Cost", ""]
    return Table(title, headers, rows, range(len(key_headers), len(headers) - 1))


def dearest_first(usages: Mapping[str, Totals]) -> list[tuple[str, Totals]]:
    return sorted(
        usages.items(),
        key=lambda item: (-(figures.cost_of(item[1]) or 0), -item[1].input_tokens, item[0]),
    )


def totals_table(view: RunView) -> Table:
    rows = [(["Everything spent"], view.usage), (["Completed work"], view.completed_usage)]
    return usage_table("Totals", [""], rows)


def nodes_table(view: RunView) -> Table:
    rows = (([node_id, node.state_in_words], node.usage) for node_id, node in view.nodes.items())
    return usage_table("By node", ["Node", "State"], rows)


def models_table(view: RunView) -> Table:
    rows = (([model or NO_KEY], usage) for model, usage in dearest_first(view.breakdown.by_model))
    return usage_table("By model", ["Model"], rows)


def invocations_table(view: RunView) -> Table:
    rows = (
        ([str(number)], usage) for number, usage in sorted(view.breakdown.by_invocation.items())
    )
    return usage_table("By invocation", ["Invocation"], rows)


def waste_table(total: Totals, waste: Waste) -> Table:
    parts = {
        "Failed or stopped": waste.failed,
        "Superseded": waste.superseded,
        "Repeated": waste.repeated,
        "All": waste.total,
    }
    rows = [
        ([name, str(figures.cost_share(part, total))], part)
        for name, part in parts.items()
        if part != NOTHING_SPENT
    ]
    return usage_table("Work that was thrown away", ["Work", "Share of cost"], rows)


def stopped_calls_table(view: RunView) -> Table:
    rows = (
        (
            [
                call_name(call, view.run.run_id),
                call_outcome(call),
                ", ".join(sorted(filter(None, call.usage_by_model))) or call.model or NO_KEY,
                call.session_id or NO_KEY,
                _until_stop(call),
            ],
            call_usage(call),
        )
        for call in view.stopped_calls
    )
    return usage_table(
        "Usage of stopped calls", ["Node", "Ended", "Model", "Session", "Until the stop"], rows
    )


def prices_table(view: RunView) -> Table:
    prices = {item for call in view.calls for item in call.price_by_model.items()}
    rows = [[model or NO_KEY, price] for model, price in sorted(prices)]
    return Table("Prices used", ["Model", "Price"], rows)


def remarks_table(view: RunView) -> Table:
    rows = [[call_name(call, view.run.run_id), note] for call in view.calls for note in call.notes]
    return Table("Remarks on calls", ["Node", "Remark"], rows)


def _until_stop(call: Call) -> str:
    reports, elapsed_ms = call.usage_until_stop.reports, call.usage_until_stop.elapsed_ms
    return f"{figures.counted(reports, 'report')} in {figures.duration(elapsed_ms / 1000)}"
