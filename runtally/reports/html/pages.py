"""Fills the templates of the run page and the spend page."""

from base64 import b64encode
from collections import Counter
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from runtally.reports import figures, tables
from runtally.reports.excerpts import excerpt, last_line, no_colours, short_names, shorten
from runtally.reports.history import History
from runtally.reports.html import charts, graph_layout, timeline
from runtally.reports.html.links import NO_LINKS, Links
from runtally.reports.outline import Outline
from runtally.reports.plain_text import one_line, printable
from runtally.reports.run_report import run_facts
from runtally.reports.run_view import NOTHING_SPENT, RunView
from runtally.reports.spend import spend_table, window_in_words
from runtally.reports.summary import caveats, run_caveats
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest, GetSpendResponse

_TEMPLATES = Path(__file__).with_name("templates")


def run_page(view: RunView, history: History) -> str:
    body = run_body(Outline(view, history))
    return _page("run.html", view=view, facts=run_facts(view), body=body)


def spend_page(window: GetSpendRequest, splits: Mapping[str, GetSpendResponse]) -> str:
    return _page("spend.html", window=window_in_words(window), body=spend_body(window, splits))


def run_body(outline: Outline, links: Links = NO_LINKS, selected: str = "") -> Markup:
    """All of a run's page below its header. `selected` is the node whose panel is open."""
    view, axis = outline.view, timeline.TimeAxis(outline.history)
    graphs = graph_layout.lay_out(view.nodes)
    states = Counter(map(outline.shown_state, view.nodes))
    by_node = tables.dearest_first({node_id: node.usage for node_id, node in view.nodes.items()})
    by_model = tables.dearest_first(view.breakdown.by_model)
    rankings = {
        "Cost by node": charts.ranked_bars((key, usage, links.node(key)) for key, usage in by_node),
        "Cost by model": charts.ranked_bars((key, usage, None) for key, usage in by_model),
    }
    if any(part.parts for part in outline.parts):
        rankings["Dearest calls"] = charts.ranked_bars(
            (place, usage, links.part(part)) for place, part, usage in outline.calls()
        )
    return _render(
        "run_body.html",
        view=view,
        links=links,
        is_static=links is NO_LINKS,
        selected=selected,
        caveats=run_caveats(view),
        states=states.most_common(),
        graphs=graphs,
        names=short_names(view.nodes, graphs[0].shape.characters),
        outline=outline,
        failures=outline.failures(),
        axis=axis,
        rows=timeline.timeline(outline.parts, axis) if axis.periods else [],
        cumulative=charts.cumulative_cost(view, axis),
        rankings=rankings,
    )


def spend_body(
    window: GetSpendRequest, splits: Mapping[str, GetSpendResponse], links: Links = NO_LINKS
) -> Markup:
    """`splits` holds one window by several keys. A period is charted, and the others ranked."""
    period = next((by for by in splits if by in charts.PERIODS), "")
    spend = splits[period or next(iter(splits))]
    return _render(
        "spend_body.html",
        spend=spend,
        links=links,
        caveats=caveats(spend.total, spend.unpriced),
        period=period,
        chart=charts.cost_by_period(period, spend.rows) if period else None,
        rankings={
            by: charts.ranked_bars(
                (row.key, row.usage, links.spend_row(by, row)) for row in split.rows
            )
            for by, split in splits.items()
            if by not in charts.PERIODS
        },
        details=[
            (spend_table([by], split), [links.spend_row(by, row) for row in split.rows])
            for by, split in splits.items()
        ],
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
        one_line=one_line,
        no_colours=no_colours,
        excerpt=excerpt,
        last_line=last_line,
        shorten=shorten,
    )
    templates.globals.update(
        figures=figures,
        tables=tables,
        charts=charts,
        NOTHING_SPENT=NOTHING_SPENT,
    )
    return templates


def _page(template: str, **values: object) -> str:
    style = stylesheet()
    style_hash = b64encode(sha256(style.encode()).digest()).decode()
    return str(_render(template, style=Markup(style), style_hash=Markup(style_hash), **values))


def _render(template: str, **values: object) -> Markup:
    return Markup(environment().get_template(template).render(values))
