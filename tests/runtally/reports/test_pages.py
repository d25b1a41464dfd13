"""The HTML pages, in Chromium."""

from datetime import timedelta
from itertools import combinations

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright

from runtally.reports.history import gather_history
from runtally.reports.html.pages import run_page, spend_page
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest
from tests.support.ledger import Script, at, cents, usage
from tests.support.programs import require_program
from tests.support.reports import page_of, priced_ledger, spend_splits, view_of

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

    boxes = await page.locator("#graph .node rect").evaluate_all(BOXES)
    frame = await page.locator("#graph svg").bounding_box()
    assert len(boxes) == count
    assert await page.locator("#graph .edge").count() == count - 1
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
    assert await page.locator("#timeline .total .spent").text_content() == "≥$1.00 PARTIAL"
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
