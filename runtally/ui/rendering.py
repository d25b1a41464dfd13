"""Fills the dashboard's templates, in the environment of the HTML reports."""

from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment

from runtally.cli.endings import takes_only_text
from runtally.client import status_name
from runtally.reports import budgets, changes
from runtally.reports.html.pages import environment, stylesheet
from runtally.reports.run_times import seconds, seconds_taken
from runtally.reports.run_view import short_id
from runtally.reports.spend import window_in_words
from runtally.ui import links

_FOLDER = Path(__file__).parent


@cache
def assets() -> dict[str, str]:
    """By path. A path holds a hash of the text, so that a browser may keep it for good."""
    own = _FOLDER / "static"
    texts = {
        "css": stylesheet() + (own / "ui.css").read_text("utf-8"),
        "js": (own / "ui.js").read_text("utf-8"),
        "svg": (own / "icon.svg").read_text("utf-8"),
    }
    return {f"/static/{sha256(t.encode()).hexdigest()[:12]}.{kind}": t for kind, t in texts.items()}


def render(template: str, values: Mapping[str, object]) -> str:
    return _environment().get_template(f"ui/{template}").render(values)


@cache
def _environment() -> Environment:
    templates = environment(_FOLDER / "templates")
    templates.filters["sentence"] = lambda text: text[:1].upper() + text[1:]
    templates.globals.update(
        assets={path.rpartition(".")[2]: path for path in assets()},
        url=links.url,
        run_url=links.run_url,
        window_url=links.window_url,
        filters_of=links.filters_of,
        window_in_words=window_in_words,
        takes_only_text=takes_only_text,
        status_name=status_name,
        seconds=seconds,
        seconds_taken=seconds_taken,
        short_id=short_id,
        limit_in_words=budgets.limit_in_words,
        changes_in_words=changes.changes_in_words,
    )
    return templates
