"""What must hold in every view, over a real ledger."""

import csv
import html
import io
import json
import re

import pytest
from markdown_it import MarkdownIt

from runtally.reports.compare import comparison_json
from runtally.reports.run_json import run_json
from service_kit.errors import FailedPrecondition, InvalidArgument, NotFound
from tests.support.ledger import Script, at, cents, usage
from tests.support.reports import every_view, priced_ledger, view_of

NOON = at("2026-03-02T12:00")


@pytest.fixture
async def ledger(tmp_path):
    async with priced_ledger(tmp_path) as opened:
        yield opened


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


def shown(name, text):
    """What a reader sees. The labels of an axis are its scale, not figures."""
    if name.endswith(".html"):
        text = re.sub(r'(?s)<style>.*?</style>|<text class="tick end"[^>]*>[^<]*', "", text)
        return html.unescape(re.sub(r"<[^>]*>", "", text.replace("</td>", " ")))
    return text


async def test_no_view_shows_an_incomplete_figure_unmarked(ledger):
    stopped = usage(7_000_000, 3_000, cache_read_tokens=2_000_000)
    run = Script(time=NOON, workflow="w").call("plan", usage(100_000, 200))
    run.start("review").report("review", stopped).stop("review", "SUPERSEDED")
    run.start("silent").stop("silent", "TIMEOUT").end("failed")
    await ledger.send(run)
    # Every figure that holds the stopped call: its own, and the sums with `plan`.
    short = re.compile(r"(.)(7,000,000|7,100,000|2,000,000|3,000\b|3,200|\$15\.\d+)")

    views = await every_view(ledger, "r", "r")

    for name, text in views.items():
        if name.endswith(".json"):
            found = list(objects_in(json.loads(text)))
            sums = [o for o in found if (o.get("input_tokens") or 0) >= 7_000_000]
            ratios = [o for o in found if o.get("value")]
            assert sums and ratios, name
            assert not any(o["complete"] or o["cost_complete"] for o in sums), name
            assert not any(o["complete"] for o in ratios), name
        elif name.endswith(".csv"):
            rows = list(csv.DictReader(io.StringIO(text)))
            flags = {(r["complete"], r["cost_complete"]) for r in rows if r["key"] != "plan"}
            assert flags == {("false", "false")}, name
        else:
            text = shown(name, text)
            assert {before for before, _ in short.findall(text)} == {"≥"}, name
            assert "PARTIAL" in text and not re.search(r"(?<!\d)[1-9][\d.]*%(?! PARTIAL)", text), (
                name
            )
    assert "100,000 in / 200 out, $0.303\n" in views["summary.txt"]
    assert re.search(r"silent +stopped \(timeout\) +usage unknown", views["summary.txt"])
    assert "## Usage of stopped calls" in views["report.md"]
    review, silent = json.loads(views["report.json"])["stopped_calls"]
    assert (review["stop_reason"], review["usage_until_stop"]["reports"]) == ("superseded", 1)
    assert (silent["state"], silent["usage"]) == ("stopped", None)


async def test_an_unpriced_model_leaves_tokens_exact_and_is_named(ledger):
    await ledger.send(Script().call("a", cents(50)).call("b", usage(1000, 100, model="mine")).end())
    for name, text in (await every_view(ledger, "r")).items():
        if name.endswith((".txt", ".md", ".html")):
            text = shown(name, text)
            assert "≥$0.50" in text and "1,050" in text and "≥1,050" not in text, name
            assert name.startswith("compare") or "No price for: mine" in text, name


@pytest.mark.parametrize(
    "text",
    [
        "<img src=x onerror=alert(1)>",
        "a | b\n# c `d` *e* _f_ [g](h) ![i](j) &amp; ~~k~~ \\",
        "\x1b[2Jred\x07\u202e\rTotal",
        '=HYPERLINK("x"),@SUM(1)',
        "\t -1+2",
    ],
)
async def test_what_users_and_models_wrote_stays_text(ledger, text):
    run = Script(workflow=text, labels={text: text}).call(
        text, usage(1, 1, model=text), output=text
    )
    await ledger.send(run.add(invocation_ended={"status": "failed", "error": text}))
    structure = {"h1", "h2", "p", "ul", "li", "table", "thead", "tbody", "tr", "th", "td"}

    for name, view in (await every_view(ledger, "r")).items():
        assert not re.search("[\x00-\x08\x0b-\x1f\u202e]", view), name
        if name.endswith(".md"):
            rendered = MarkdownIt().enable(["table", "strikethrough"]).render(view)
            assert set(re.findall(r"<(\w+)", rendered)) <= structure, name
            if "\x1b" not in text and name != "spend-day.md":
                assert f"<td>{html.escape(' '.join(text.split()))}</td>" in rendered, name
        elif name.endswith(".csv"):
            _, row = csv.reader(io.StringIO(view))
            assert not row[0].lstrip().startswith(("=", "+", "-", "@")), name


async def test_compare_never_calls_a_lower_bound_cheaper(ledger):
    short = Script("short").start("a").report("a", cents(1)).stop("a", "TIMEOUT").end("failed")
    await ledger.send(
        short, Script("dear").call("a", cents(50)), Script("fair").call("a", cents(40))
    )
    dear, fair, short = [await view_of(ledger, name) for name in ("dear", "fair", "short")]

    exact, mixed = comparison_json([dear, fair]), comparison_json([dear, fair, short])

    assert exact["cheapest"] == "fair"
    assert exact["runs"][1]["difference"] == {
        "input_tokens": -10,
        "output_tokens": 0,
        "cost_usd": "-0.1",
    }
    assert mixed["cheapest"] is None
    assert set(mixed["runs"][2]["difference"].values()) == {None}
    text = (await every_view(ledger, "dear", "fair", "short"))["compare.txt"]
    assert re.search(r"Against the first +-\$0\.10 \(-20\.0%\) +unknown\n", text)
    assert "Which run cost least is unknown" in text


async def test_a_view_holds_every_page_and_whole_outputs(ledger):
    run, big = Script(), "é" * 1_000_000
    for number in range(1100):
        run.call(f"n{number}", cents(1))
    await ledger.send(run.call("big", cents(1), output=big))

    reported = run_json(await view_of(ledger))

    assert len(reported["nodes"]) == len(reported["calls"]) == 1101
    assert reported["nodes"]["big"]["output"] == big
    assert (reported["status"], reported["usage"]["cost_usd"]) == ("unknown", "11.01")


async def test_a_recorded_run_is_found_by_its_id_or_a_unique_start(ledger):
    await ledger.send(Script("job-1", time=NOON), Script("job-10", time=NOON), Script("newest"))
    found = [(await view_of(ledger, name)).run.run_id for name in ("job-1", "new")]
    assert found == ["job-1", "newest"]
    with pytest.raises(FailedPrecondition, match="only the executor knows your last run"):
        await view_of(ledger, "last")
    with pytest.raises(InvalidArgument, match="several runs"):
        await view_of(ledger, "job")
    with pytest.raises(NotFound, match="no run matches"):
        await view_of(ledger, "other")
