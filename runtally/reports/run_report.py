"""What the written report of one run holds."""

from runtally.reports import figures, tables
from runtally.reports.excerpts import excerpt
from runtally.reports.history import History
from runtally.reports.outline import Outline
from runtally.reports.run_view import RunView, fork_origin, starting_point
from runtally.reports.summary import run_caveats
from runtally.reports.tables import Document, Table

_ERROR_CHARACTERS = 600
_DEAREST_CALLS = 10


def run_facts(view: RunView) -> list[tuple[str, str]]:
    run = view.run
    started = run.created_at
    facts = {
        "Run": run.run_id,
        "Started": f"{started.ToDatetime():%Y-%m-%d %H:%M:%S} UTC" if started.seconds else "",
        "Sub-run of": run.parent_run_id,
        "Forked from": fork_origin(run),
        "Branch": run.branch,
        "Started from": starting_point(run),
        "Outcome": run.outcome,
        "Labels": ", ".join(f"{key}={value}" for key, value in sorted(run.labels.items())),
    }
    return [(name, value) for name, value in facts.items() if value]


def run_report(view: RunView, history: History) -> Document:
    outline = Outline(view, history)
    facts = [("Status", view.status), *run_facts(view)]
    if view.run.error:
        facts.append(("Cause", excerpt(view.run.error, _ERROR_CHARACTERS)))
    facts.append(("Cache hit rate", str(figures.cache_hit_rate(view.usage))))
    appendix = (
        _failures_table(outline),
        *_inner_tables(outline),
        tables.prices_table(view),
        tables.remarks_table(view),
    )
    return Document(
        f"Usage of {view.run.workflow or view.run.run_id}",
        facts,
        [
            tables.totals_table(view),
            tables.nodes_table(view),
            tables.models_table(view),
            tables.invocations_table(view),
            tables.waste_table(view.usage, view.breakdown.waste),
            tables.stopped_calls_table(view),
            *(table for table in appendix if table.rows),
        ],
        [*run_caveats(view), figures.LIST_PRICES],
    )


def _failures_table(outline: Outline) -> Table:
    rows = [
        [each.place, each.when, each.outcome, excerpt(each.reason, _ERROR_CHARACTERS)]
        for each in outline.failures()
    ]
    return Table("Failures", ["Where", "When", "Outcome", "Reason"], rows)


def _inner_tables(outline: Outline) -> list[Table]:
    """What the table of nodes cannot show of loops, fan-outs and sub-runs."""
    if not any(part.parts for part in outline.parts):
        return []
    parts = (
        ([place, part.kind, ", ".join(filter(None, [part.state, part.remark]))], part.usage)
        for top in outline.parts
        if top.parts
        for place, part in [(top.name, top), *((f"{top.name} / {p.name}", p) for p in top.parts)]
    )
    calls = (([place], usage) for place, _, usage in outline.calls()[:_DEAREST_CALLS])
    return [
        tables.usage_table("Loops, fan-outs and sub-runs", ["Part", "Kind", "State"], parts),
        tables.usage_table("Dearest calls", ["Call"], calls),
    ]
