"""The plain-text summary of a run, for a terminal."""

from collections import Counter
from collections.abc import Sequence

from runtally.reports import figures
from runtally.reports.plain_text import aligned, one_line
from runtally.reports.run_view import (
    NOTHING_SPENT,
    NodeView,
    RunView,
    call_name,
    call_outcome,
    call_usage,
)
from runtally_api.accounting.v1.usage_pb2 import Totals

_MOST_ROWS = 40
_QUIET_STATES = ("completed", "skipped", "pending")


def run_summary(view: RunView) -> str:
    run = view.run
    lines = [one_line(f"Run {run.run_id}{run.workflow and f' ({run.workflow})'}: {view.status}")]
    for section in (_nodes(view), _stopped_calls(view), _totals(view)):
        if section:
            lines += ["", *section]
    return "\n".join(lines)


def caveats(total: Totals, unpriced: Sequence[str]) -> list[str]:
    """Why the figures may be short, and how to read them."""
    notes = unpriced_notes(unpriced)
    return notes if figures.is_exact(total) else [*notes, figures.LEGEND]


def unpriced_notes(unpriced: Sequence[str]) -> list[str]:
    way_out = "Add prices to your prices.yaml, then run `runtally reprice`."
    return [f"No price for: {', '.join(unpriced)}.", way_out] if unpriced else []


def run_caveats(view: RunView) -> list[str]:
    missing = view.missing_events
    notes = [f"Events missing from accounting: {missing:,}."] if missing else []
    return [*notes, *caveats(view.usage, view.breakdown.unpriced)]


def _nodes(view: RunView) -> list[str]:
    nodes = list(view.nodes.values())
    shown = nodes
    took = {node_id: figures.duration(s) for node_id, s in view.seconds_by_node.items()}
    if len(nodes) > _MOST_ROWS:
        shown = sorted(nodes, key=_interest, reverse=True)[: _MOST_ROWS // 2]
    rows = [
        (
            node.node.node_id,
            node.state_in_words,
            took.get(node.node.node_id, ""),
            "" if node.usage == NOTHING_SPENT else figures.usage_line(node.usage),
        )
        for node in shown
    ]
    lines = aligned(rows, right={2}) if took else aligned([(*row[:2], row[3]) for row in rows])
    if len(shown) < len(nodes):
        states = Counter(node.state for node in nodes)
        counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
        lines.append(f"and {len(nodes) - len(shown):,} more; in all: {counts}")
    return [f"  {line}" for line in lines]


def _interest(node: NodeView) -> tuple[bool, float]:
    return node.state not in _QUIET_STATES, float(node.usage.cost_usd or 0)


def _stopped_calls(view: RunView) -> list[str]:
    calls = view.stopped_calls
    rows = [
        (
            call_name(call, view.run.run_id),
            call_outcome(call),
            figures.usage_line(call_usage(call)),
        )
        for call in calls[:_MOST_ROWS]
    ]
    lines = aligned(rows)
    if len(calls) > _MOST_ROWS:
        lines.append(f"and {len(calls) - _MOST_ROWS:,} more; `runtally report` lists them all")
    return ["Usage of stopped calls", *(f"  {line}" for line in lines)] if calls else []


def _totals(view: RunView) -> list[str]:
    rows = [("Total", figures.usage_line(view.usage))]
    if view.completed_usage != view.usage:
        rows.append(("Completed work", figures.usage_line(view.completed_usage)))
    return [*aligned(rows), *map(one_line, run_caveats(view))]
