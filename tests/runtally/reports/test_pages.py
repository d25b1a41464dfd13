"""The HTML pages, in Chromium."""

from datetime import UTC, datetime, timedelta
from itertools import combinations

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright

from runtally.reports.compare import comparison
from runtally.reports.history import gather_history
from runtally.reports.html.links import Links
from runtally.reports.html.pages import (
    environment,
    run_body,
    run_page,
    spend_body,
    spend_page,
    stylesheet,
)
from runtally.reports.outline import Outline
from runtally.reports.spend import gather_spend
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest
from runtally_api.executor.v1.executor_pb2 import RUN_STATUS_RUNNING
from tests.support.ledger import Script, at, cents, usage
from tests.support.programs import require_program
from tests.support.reports import markdown_of, page_of, priced_ledger, spend_splits, view_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

NOON = at("2026-03-02T12:00")
BOXES = "all => all.map(one => one.getBoundingClientRect().toJSON())"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(
            executable_path=require_program("chromium"), args=["--disable-gpu", "--disable-quic"]
        )


@pytest_asyncio.fixture(loop_scope="module")
async def ledger(tmp_path):
    async with priced_ledger(tmp_path) as opened:
        yield opened


@pytest_asyncio.fixture(loop_scope="module")
async def load(browser, tmp_path):
    """Opens a page, which must ask for nothing else and must not break its own policy."""
    requests, complaints, file = set(), [], tmp_path / "page.html"

    async def opened(text, **options):
        file.write_text(text, "utf-8")
        page = await browser.new_page(**options)
        page.on("request", lambda request: requests.add(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        await page.goto(file.as_uri())
        return page

    yield opened
    for context in browser.contexts:
        await context.close()
    assert (requests, complaints) == ({file.as_uri()}, [])


async def layered_page(ledger, count, run_id="r"):
    run = Script(run_id, time=NOON)
    for number in range(count):
        run.start(f"n{number}")
        run.time += timedelta(seconds=1)
        run.complete(f"n{number}", cents(1), output="done")
    await ledger.send(run.end())
    view = await view_of(ledger, run_id)
    for number in range(1, count):
        view.nodes[f"n{number}"].node.depends_on.append(f"n{max(0, number - 7)}")
    return run_page(view, await gather_history(ledger.stub, view))


@pytest.mark.parametrize(("count", "scheme"), [(3, "light"), (3, "dark"), (300, "dark")])
async def test_every_node_is_drawn_apart_and_inside_the_page(ledger, load, count, scheme):
    page = await load(await layered_page(ledger, count), color_scheme=scheme)

    boxes = await page.locator(".graph:visible .node rect").evaluate_all(BOXES)
    frame = await page.locator(".graph:visible").bounding_box()
    assert len(boxes) == count
    assert await page.locator(".graph:visible .edge").count() == count - 1
    for box in boxes:
        assert frame["x"] <= box["left"] < box["right"] <= frame["x"] + frame["width"]
        assert frame["y"] <= box["top"] < box["bottom"] <= frame["y"] + frame["height"]
    for a, b in combinations(boxes, 2):
        assert abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= a["height"]
    background = await page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(background[4:].split(",")[0]) < 128) == (scheme == "dark")
    assert await page.locator("main .hatch, .partial").count() == 0
    await page.set_viewport_size({"width": 390, "height": 800})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 390


async def test_lower_bounds_are_drawn_as_such_across_invocations(ledger, load):
    first = Script(time=NOON).call("plan", cents(30)).start("review").report("review", cents(20))
    first.time += timedelta(seconds=10)
    first.stop("review", "TIMEOUT").end("failed")
    second = Script(invocation=2, time=NOON + timedelta(days=3)).start("review")
    second.time += timedelta(seconds=10)
    await ledger.send(first, second.complete("review", cents(50)).end())

    page = await load(await page_of(ledger))

    one, two = await page.locator("#timeline .period").evaluate_all(BOXES)
    assert one["width"] == pytest.approx(two["width"]) and 0 < two["left"] - one["right"] < 30
    assert await page.locator(".attempt .hatch").count() == 1
    assert await page.locator(".attempt.failed .hatch").count() == 1
    assert await page.locator("#cumulative .line").count() == 2
    assert await page.locator("#cumulative .line.short").count() == 1
    assert await page.locator("#timeline .cumulative .spent").text_content() == "≥$1.00 PARTIAL"
    assert await page.locator(".ranking li:has(.hatch) .label").all_inner_texts() == [
        "review",
        "cent",
    ]

    page = await load(spend_page(GetSpendRequest(), await spend_splits(ledger)))

    short_day, exact_day = await page.locator(".day").all()
    assert await short_day.locator(".hatch").count() == 1
    assert await exact_day.locator(".hatch").count() == 0
    assert (await short_day.locator(".waste").bounding_box())["height"] > 0


async def test_nothing_that_a_run_holds_becomes_markup(ledger, load):
    text = "\n\"'></title></pre></style></svg><script>document.title=1</script><img src=x> {{ 1 }}"
    run = Script(text, workflow=text, labels={text: text})
    run.call(text, usage(1, 1, model=text), output=text)
    run.start("b", iteration=text).add("b", iteration=text, usage_reported={"session_id": text})
    await ledger.send(run.add(invocation_ended={"status": "failed", "error": text}))

    report = await load(await page_of(ledger, text))
    assert await report.locator("#outputs pre").text_content() == text
    spend = await load(spend_page(GetSpendRequest(), await spend_splits(ledger)))

    for page in (report, spend):
        assert await page.locator("script, img").count() == 0
        assert "<script>" in await page.locator("main").inner_text()
        assert (await page.title()).endswith("runtally")


async def test_the_policy_stops_a_script_that_got_in(ledger, browser):
    await ledger.send(Script(workflow="w"))
    page = await browser.new_page()
    text = await page_of(ledger)
    await page.set_content(text.replace("<main>", "<script>document.title='ran'</script><main>"))
    assert await page.title() == "w · runtally"


async def test_an_empty_ledger_has_a_spend_page(ledger, load):
    page = await load(spend_page(GetSpendRequest(), await spend_splits(ledger)))
    assert await page.locator(".lead dd").first.inner_text() == "$0.00"


async def test_the_page_grows_in_proportion_to_the_run(ledger):
    small, large = [await layered_page(ledger, count, f"r{count}") for count in (1000, 10_000)]
    assert large.count('<g class="node ') == 10_000
    assert len(large) < 10.5 * len(small)


def fan_out_and_loop(count=20):
    """Every third child fails. The dearest call is in child 7, and the next in iteration 2."""
    run = Script(time=NOON, workflow="ship")
    run.add("review", node_started={"kind": "workflow", "spends_nothing": True})
    children = []
    for number in range(1, count + 1):
        run.time += timedelta(seconds=1)
        origin = {"workflow": "check", "parent_run_id": "r", "parent_node_id": "review"}
        child = Script(f"c{number}", time=run.time, **origin).start("judge")
        if number % 3:
            child.complete("judge", cents(90 if number == 7 else 1)).end()
        else:
            child.fail("judge", cents(1))
            child.add(invocation_ended={"status": "failed", "error": "node judge failed: it broke"})
        children.append(child)
    run.add("review", node_completed={})
    run.add("fix", node_started={"kind": "loop", "spends_nothing": True})
    for iteration, spent in (("1", 5), ("2", 40)):
        run.call("fix", cents(spent), iteration=iteration)
    return [run.add("fix", node_completed={}).end(), *children]


async def test_fan_outs_and_loops_open_up_with_kind_and_cost(ledger, load):
    await ledger.send(*fan_out_and_loop())
    page = await load(await page_of(ledger))

    assert "6 of 20 failed" in await page.locator(".graph:visible .node.mixed").text_content()
    fan_out, loop = await page.locator("#timeline > details").all()
    assert " ".join((await loop.inner_text()).split()) == "fix loop 2 iterations 0 ms $0.45"
    for part in (fan_out, loop):
        await part.locator("summary").first.press("Enter")
    assert await loop.locator("div.row .spent").all_inner_texts() == ["$0.05", "$0.40"]
    assert await fan_out.locator("summary .who.failed:visible").count() == 6
    assert await fan_out.locator("summary .spent").first.inner_text() == "$1.09"
    dearest = await page.locator("#dearest-calls .label").all_inner_texts()
    assert dearest[:2] == ["review / check c7 / judge", "fix / iteration 2"]
    assert await page.locator("#failures li").count() == 6
    markdown = await markdown_of(ledger)
    assert "| review | workflow | completed, 6 of 20 failed | 109 | 0 | $1.09 |" in markdown
    assert "| review / check c7 / judge | 90 | 0 | $0.90 |" in markdown


async def test_a_failure_keeps_its_reason_after_a_retry_or_a_resume(ledger, load):
    error = "exit 1\n" + "collected a test\n" * 200 + "\x1b[31mAssertionError\x1b[0m: no rows"
    first = Script(time=NOON).start("plan").fail("plan", cents(1)).call("plan", cents(1), attempt=2)
    first.start("build").add("build", node_failed={"error": error}).end("failed")
    second = Script(invocation=2, time=NOON)
    second.add(invocation_ended={"status": "failed", "error": "the budget is spent"})
    output = f"first line\n{'x' * 500_000}\nlast line"
    third = Script(invocation=3, time=NOON).call("build", cents(1), output=output).end()
    await ledger.send(first, second, third)

    page = await load(await page_of(ledger))
    for text in (await page.locator("#failures").inner_text(), await markdown_of(ledger)):
        assert "it broke" in text and "AssertionError: no rows" in text
        assert "the budget is spent" in text and text.count("completed later") == 2
        assert "[31m" not in text
    shown = await page.locator("#outputs pre").text_content()
    assert shown.startswith("first line") and shown.endswith("last line") and len(shown) < 2100


@pytest.mark.parametrize(
    ("parallel", "chain", "width"), [(12, 1, 1280), (2, 9, 1280), (2, 9, 390), (60, 2, 1280)]
)
async def test_every_arrow_is_a_dependency_and_crosses_no_node(
    ledger, load, parallel, chain, width
):
    needs = {"n0": [], **{f"p{number}": ["n0"] for number in range(parallel)}}
    needs["n1"] = [*needs]
    needs |= {f"n{number + 1}": [f"n{number}"] for number in range(1, chain)}
    needs |= {"a": [], "b": ["a"], "alone": []}
    run = Script(time=NOON)
    for node_id in needs:
        run.call(node_id, cents(1))
    await ledger.send(run.end())
    view = await view_of(ledger)
    for node_id, others in needs.items():
        view.nodes[node_id].node.depends_on.extend(others)
    page = await load(run_page(view, await gather_history(ledger.stub, view)))

    await page.set_viewport_size({"width": width, "height": 800})
    touched = await page.locator(".graph:visible").evaluate("""graph => {
        const nodes = [...graph.querySelectorAll('.node')].map(node =>
            [node.textContent.split(':')[0], node.querySelector('rect').getBoundingClientRect()])
        return [...graph.querySelectorAll('.edge')].map(edge => {
            const length = edge.getTotalLength(), matrix = edge.getScreenCTM()
            const points = Array.from({length: 41}, (_, step) =>
                edge.getPointAtLength(length * step / 40).matrixTransform(matrix))
            return [...new Set(points.flatMap(({x, y}) => nodes.filter(([, box]) =>
                box.left - 1 < x && x < box.right + 1 && box.top - 1 < y && y < box.bottom + 1
            ).map(([name]) => name)))]
        })
    }""")
    assert sorted(touched) == sorted([other, each] for each in needs for other in needs[each])


async def test_charts_fit_a_phone_and_keep_their_text_readable(ledger, load):
    long = "a_name_that_has_nowhere_to_break_" * 4
    late = Script("late", time=NOON + timedelta(days=40), workflow=long).call(long, cents(9))
    await ledger.send(*fan_out_and_loop(), late.start("cut").report("cut", cents(1)).end())
    spend = spend_page(GetSpendRequest(), await spend_splits(ledger))

    for text in (spend, await page_of(ledger), await page_of(ledger, "late")):
        page = await load(text, viewport={"width": 390, "height": 800})
        drawn = page.locator(".day .fill, .attempt rect, #cumulative .line, .ranking li > *")
        boxes = await drawn.evaluate_all(BOXES)
        assert boxes and all(0 <= box["left"] <= box["right"] <= 378 for box in boxes)
        sizes = await page.locator("svg text").evaluate_all(
            "all => all.map(t => parseFloat(getComputedStyle(t).fontSize) * (t.getCTM()?.a ?? 1))"
        )
        assert min(sizes) >= 11
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390


async def test_two_compared_runs_fit_a_phone(ledger, load):
    run_ids = ["a" * 32, "b" * 32]
    for run_id, price in zip(run_ids, (1, 2), strict=True):
        await ledger.send(Script(run_id, time=NOON).call("plan", cents(price)).end())
    document = comparison([await view_of(ledger, run_id) for run_id in run_ids])
    document.tables[0].rows.append(["Result", *["Ready to merge, once the guide has it"] * 2])
    body = environment().from_string('{% import "parts.html" as parts %}{{ parts.section(table) }}')
    text = f"<style>{stylesheet()}</style><main>{body.render(table=document.tables[0])}</main>"

    page = await load(f"<!doctype html>{text}", viewport={"width": 390, "height": 800})

    assert max(box["right"] for box in await page.locator("td").evaluate_all(BOXES)) <= 378
    assert document.notes[0] == f"Lowest cost: {'a' * 12} (completed)."


async def test_a_recent_window_is_named_in_words(ledger, load):
    page = await load(spend_page(GetSpendRequest(since="30d"), await spend_splits(ledger)))
    assert "the last 30 days (UTC)" in await page.locator("body").inner_text()


async def test_a_running_runs_time_goes_on_after_its_last_event(ledger, load):
    await ledger.send(Script(time=datetime.now(UTC) - timedelta(hours=2)).start("think"))
    view = await view_of(ledger)
    view.run.status = RUN_STATUS_RUNNING
    page = await load(run_page(view, await gather_history(ledger.stub, view)))
    assert (await page.locator("#working-time").inner_text()).startswith("2 h 0")
    assert (await page.locator(".row:has(.running) .took").inner_text()).startswith("2 h 0")


class Addresses(Links):
    def node(self, node_id, run_id="", iteration=""):
        return f"/node/{run_id}/{node_id}/{iteration}"

    def run(self, run_id):
        return f"/run/{run_id}"

    def spend_row(self, by, row):
        return f"/{by}/{row.key}"


async def test_the_dashboards_bodies_lead_to_nodes_runs_and_rows(ledger, load):
    await ledger.send(*fan_out_and_loop())
    view = await view_of(ledger)
    body = run_body(Outline(view, await gather_history(ledger.stub, view)), Addresses(), "fix")
    for address in ("/node//review/", "/run/c7", "/node/c7/judge/", "/node//fix/2"):
        assert f'href="{address}"' in body
    page = await load(f"<!doctype html>{body}")
    assert await page.locator(".node.selected .name").first.text_content() == "fix"

    periods = {"day": ("2026-03-02", "Mar 2"), "week": ("2026-03-02", "Mar 2")}
    for by, (key, label) in {**periods, "month": ("2026-03", "Mar 2026")}.items():
        request = GetSpendRequest(by=by)
        body = spend_body(request, {by: await gather_spend(ledger.stub, request)}, Addresses())
        assert f'<a href="/{by}/{key}"><g class="day">' in body and f">{label}</text>" in body


async def test_a_large_fan_out_is_counted_whole_though_few_children_are_read(ledger, load):
    await ledger.send(*fan_out_and_loop(150))
    view = await view_of(ledger)
    history = await gather_history(ledger.stub, view)
    assert sum(bool(inner.events) for _, inner in history.sub_runs) <= 40

    page = await load(run_page(view, history))
    assert "50 of 150 failed" in await page.locator("#timeline summary").first.inner_text()
    assert await page.locator("#failures li").count() == 50
    assert (
        await page.locator("#dearest-calls .label").first.inner_text()
        == "review / check c7 / judge"
    )
    costs = (
        await page.locator("#timeline > details")
        .first.locator(":scope > div .spent, :scope > details > summary .spent")
        .all_text_contents()
    )
    assert sum(round(100 * float(cost[1:])) for cost in costs) == 149 + 90
