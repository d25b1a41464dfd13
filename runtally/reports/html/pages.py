"""Fills the templates of the run page and the spend page."""

from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from runtally.reports import figures, tables
from runtally.reports.excerpts import excerpt, no_colours, shorten
from runtally.reports.html import charts, graph_layout, timeline
from runtally.reports.html.links import NO_LINKS, Links
from runtally.reports.plain_text import one_line, printable
from runtally.reports.run_report import run_facts
from runtally.reports.run_view import NOTHING_SPENT, RunView
from runtally.reports.spend import spend_table, window_in_words
from runtally.reports.summary import caveats, run_caveats
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest, GetSpendResponse

__all__ = ["Links", "environment", "run_body", "run_page", "spend_body", "spend_page", "stylesheet"]

_TEMPLATES = Path(__file__).with_name("templates")


def run_page(view: RunView, events: Sequence[Event]) -> str:
    return _page("run.html", view=view, facts=run_facts(view), body=run_body(view, events))


def spend_page(window: GetSpendRequest, splits: Mapping[str, GetSpendResponse]) -> str:
    return _page("spend.html", window=window_in_words(window), body=spend_body(window, splits))


def run_body(
    view: RunView, events: Sequence[Event], links: Links = NO_LINKS, selected: str = ""
) -> Markup:
    axis = timeline.TimeAxis(events)
    by_node = {node_id: node.usage for node_id, node in view.nodes.items()}
    return _render(
        "run_body.html",
        view=view,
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


def spend_body(
    window: GetSpendRequest, splits: Mapping[str, GetSpendResponse], links: Links = NO_LINKS
) -> Markup:
    """`splits` holds the same window by "day", and by whatever else the page should rank."""
    days = splits["day"]
    return _render(
        "spend_body.html",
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


@cache
def stylesheet() -> str:
    return (_TEMPLATES / "style.css").read_text("utf-8")


@cache
def environment(*more_template_folders: Path) -> Environment:
    templates = Environment(
        loader=FileSystemLoader([*more_template_folders, _TEMPLATES]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters.update(
        one_line=one_line, no_colours=no_colours, excerpt=excerpt, shorten=shorten
    )
    templates.globals.update(
        figures=figures,
        tables=tables,
        charts=charts,
        NOTHING_SPENT=NOTHING_SPENT,
        WIDTH=graph_layout.WIDTH,
        LEFT=timeline.LEFT,
        RIGHT=timeline.RIGHT,
    )
    return templates


def _page(template: str, **values: object) -> str:
    style = stylesheet()
    style_hash = b64encode(sha256(style.encode()).digest()).decode()
    return str(_render(template, style=Markup(style), style_hash=Markup(style_hash), **values))


def _render(template: str, **values: object) -> Markup:
    return Markup(environment().get_template(template).render(values))
