"""Fills the templates of the run page and the spend page."""

from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from runtally.reports import figures, tables
from runtally.reports.html import charts, graph_layout, timeline
from runtally.reports.plain_text import one_line, printable
from runtally.reports.run_report import run_facts
from runtally.reports.run_view import NOTHING_SPENT, RunView
from runtally.reports.spend import spend_table, window_in_words
from runtally.reports.summary import caveats, run_caveats
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest, GetSpendResponse

_TEMPLATES = Path(__file__).with_name("templates")


def run_page(view: RunView, events: Sequence[Event]) -> str:
    axis = timeline.TimeAxis(events)
    by_node = {node_id: node.usage for node_id, node in view.nodes.items()}
    return _render(
        "run.html",
        view=view,
        facts=run_facts(view),
        caveats=run_caveats(view),
        states=Counter(node.state for node in view.nodes.values()).most_common(),
        graph=graph_layout.lay_out(view.nodes),
        axis=axis,
        working_seconds=sum(period.end - period.start for period in axis.periods),
        timeline=timeline.timeline(view, events, axis),
        cumulative=charts.cumulative_cost(view, axis),
        node_bars=charts.ranked_bars(tables.dearest_first(by_node)),
        model_bars=charts.ranked_bars(tables.dearest_first(view.breakdown.by_model)),
    )


def spend_page(window: GetSpendRequest, splits: Mapping[str, GetSpendResponse]) -> str:
    """`splits` holds the same window by "day", and by whatever else the page should rank."""
    days = splits["day"]
    return _render(
        "spend.html",
        window=window_in_words(window),
        spend=days,
        caveats=caveats(days.total, days.unpriced),
        daily=charts.daily_cost(days.rows),
        rankings={
            by: charts.ranked_bars([(row.key, row.usage) for row in spend.rows])
            for by, spend in splits.items()
            if by != "day"
        },
        details=[spend_table(by, spend) for by, spend in splits.items()],
    )


def _render(template: str, **values: object) -> str:
    style = (_TEMPLATES / "style.css").read_text("utf-8")
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["one_line"] = one_line
    environment.globals.update(
        figures=figures,
        tables=tables,
        charts=charts,
        NOTHING_SPENT=NOTHING_SPENT,
        WIDTH=graph_layout.WIDTH,
        LEFT=timeline.LEFT,
        RIGHT=timeline.RIGHT,
        style=Markup(style),
        style_hash=Markup(b64encode(sha256(style.encode()).digest()).decode()),
    )
    return environment.get_template(template).render(values)
