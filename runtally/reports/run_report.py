"""What the written report of one run holds."""

from runtally.reports import figures, tables
from runtally.reports.run_view import RunView, starting_point
from runtally.reports.summary import run_caveats
from runtally.reports.tables import Document


def run_facts(view: RunView) -> list[tuple[str, str]]:
    run = view.run
    started = run.created_at
    facts = {
        "Run": run.run_id,
        "Started": f"{started.ToDatetime():%Y-%m-%d %H:%M:%S} UTC" if started.seconds else "",
        "Sub-run of": run.parent_run_id,
        "Branch": run.branch,
        "Started from": starting_point(run),
        "Outcome": run.outcome,
        "Labels": ", ".join(f"{key}={value}" for key, value in sorted(run.labels.items())),
    }
    return [(name, value) for name, value in facts.items() if value]


def run_report(view: RunView) -> Document:
    facts = [("Status", view.status), *run_facts(view)]
    if view.run.error:
        facts.append(("Cause", view.run.error))
    facts.append(("Cache hit rate", str(figures.cache_hit_rate(view.usage))))
    appendix = (tables.prices_table(view), tables.remarks_table(view))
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
