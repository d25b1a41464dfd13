"""The dashboard in Chromium, on real services and the real Claude program."""

import csv
import re
import signal
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from runtally.reports.figures import dollars
from tests.support.certificates import Authority
from tests.support.dashboard import Dashboard, chromium
from tests.support.runs import bash, once, spend, tally, times, write_workflow
from tests.support.waiting import PATIENCE_SECONDS, wait_until

OURS = re.compile(r"file:|https?://127\.0\.0\.1:")
MARKUP = '<img src=x onerror="alert(1)"> & </textarea>'


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    """It must load nothing from elsewhere, keep to its policy, and run no one's markup."""
    context, faults = browser.new_context(ignore_https_errors=True), []
    context.set_default_timeout(PATIENCE_SECONDS * 1000)
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
    page.on("request", lambda sent: OURS.match(sent.url) or faults.append(sent.url))
    yield page
    context.close()
    assert faults == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).first


def in_dialog(page, opener, confirmation, **fields):
    button(page, opener).click()
    dialog = page.locator("dialog[open]")
    for name, value in fields.items():
        dialog.locator(f"[name={name}]").fill(value)
    button(dialog, confirmation).click()


def answer(page, name):
    # A question that has just appeared takes no answer for a moment.
    page.locator(".gate").wait_for()
    wait_until(lambda: page.locator(".gate").evaluate("gate => !(gate.heldUntil > Date.now())"))
    button(page, name).click()


def has_status(page, status):
    expect(page.locator("h1 .status")).to_have_text(status)


def cost(usage):
    return dollars(Decimal(usage["cost_usd"]), exact=usage["cost_complete"])


def headline(page, usage):
    for figure in (cost(usage), f"{usage['input_tokens']:,}", f"{usage['output_tokens']:,}"):
        expect(page.locator(".headline")).to_contain_text(figure)


def cookies_sent_to_another_port(page):
    """To a server on the same host, when the browser visits it."""

    class Echo(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/plain\r\n\r\nGot ")
            self.wfile.write(self.headers.get("cookie", "").encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server, page.context.new_page() as tab:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            return tab.goto(f"http://127.0.0.1:{server.server_port}/").text().removeprefix("Got ")
        finally:
            server.shutdown()


def test_every_action_on_servers_and_figures_equal_to_the_command_line(cli, page, model_server):
    script = "[[model tag=a in=4000 out=300 tools=1 run='echo hello > made.txt' say=Written]]"
    write_workflow(
        cli,
        "fix",
        {
            "id": "agent",
            "model": "claude-sonnet-4-6",
            "prompt": f"Fix $INPUTS.issue {script}",
        },
        {"id": "ask", "depends_on": ["agent"], "approval": {"message": "Ship $INPUTS.issue?"}},
        {"id": "ci", "depends_on": ["ask"], "wait": {"event": "green", "deadline_ms": 600_000}},
        bash("build", tally("build"), spend(500, 20), depends_on=["ci"]),
        bash(
            "check",
            '[ -e "$HOME/mended" ] || { echo "no compiler" >&2; exit 1; }',
            depends_on=["build"],
        ),
        inputs={"issue": {"required": True}},
    )
    cli.make_repository()
    cli.serve()
    dashboard = Dashboard(cli).start()
    page.goto(dashboard.link)
    expect(page.locator("#calm")).to_contain_text("No runs yet")
    home = page.url
    assert cookies_sent_to_another_port(page) == ""

    page.keyboard.press("c")
    page.get_by_label("Message").fill("for the Sydney shop")
    page.locator("[name='input:issue']").fill(MARKUP)
    page.get_by_label("Works in").select_option("directory")
    page.get_by_label("Git URL or folder").fill(str(cli.project))
    button(page, "Start").click()
    has_status(page, "paused")
    run_url, run_id = page.url, page.url.rpartition("/")[2]

    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.locator("#prompt")).to_contain_text(f"Fix {MARKUP}")
    expect(page.locator(".transcript")).to_contain_text("made.txt")
    expect(page.locator("#output pre")).to_contain_text("Written")
    expect(page.locator("#node-changes .added")).to_have_text("+hello")
    expect(page.locator("#node-usage")).to_contain_text(
        "{:,} in / {:,} out".format(*model_server.billed("a"))
    )
    page.keyboard.press("Escape")
    expect(page.locator(".panel")).to_have_count(0)

    page.keyboard.press("n")
    expect(page.locator("#needing .question")).to_have_text(f"Ship {MARKUP}?")
    expect(page.locator("#needing .reply")).to_contain_text("Written")
    expect(page.locator("#needing .added")).to_have_text("+hello")
    page.get_by_label("Add a comment").fill("fine")
    answer(page, "Approve")
    in_dialog(page, "Send event", "Send", payload="{")
    expect(page.locator("dialog[open]")).to_contain_text("not JSON")
    page.locator("dialog[open] [name=payload]").fill("{}")
    button(page, "Send").click()
    expect(page.locator("#failed")).to_contain_text("no compiler")

    page.goto(f"{run_url}?node=build")
    in_dialog(page, "Redo from here", "Redo")
    expect(page.locator("#attempts li")).to_have_count(2)
    has_status(page, "failed")
    failing = cli.json("fork", run_id, "--from", "check", status=1)["run_id"]
    cli.write(f"{cli.env['HOME']}/mended", "")
    in_dialog(page, "Resume", "Resume")
    has_status(page, "completed")
    run = cli.json("show", run_id)
    assert times(cli, "build") == 2 and len(model_server.requests("a")) == 2
    assert [(each["decision"], each["comment"]) for each in run["answers"]] == [("approve", "fine")]
    headline(page, run["metadata"]["usage"])

    page.goto(f"{home}runs/{failing}")
    in_dialog(page, "Abandon run", "Abandon for good")
    has_status(page, "cancelled")
    expect(button(page, "Resume")).to_have_count(0)

    page.goto(f"{run_url}?node=ask")
    in_dialog(page, "Fork from here", "Fork")
    has_status(page, "paused")
    in_dialog(page, "Cancel run", "Cancel for good")
    has_status(page, "cancelled")
    page.get_by_role("link", name="Compare with the original").click()
    expect(page.get_by_role("row", name="Cost").first).to_contain_text(
        cost(run["metadata"]["usage"])
    )

    page.keyboard.press("r")
    for listed in cli.json("runs"):
        price = page.locator(f"#run-{listed['run_id']} .price")
        expect(price).to_have_text(cost(listed["metadata"]["usage"]))
    for box in page.get_by_role("checkbox").all():
        box.check()
    button(page, "Compare ticked").click()
    expect(page.locator("#verdict")).to_contain_text("Lowest cost")
    page.go_back()
    page.get_by_label("Status").select_option("completed")
    expect(page.locator("li.entry")).to_have_count(1)
    page.get_by_label("Search").fill("SYDNEY elsewhere")
    expect(page.locator(".empty")).to_contain_text("No run matches")
    assert "q=SYDNEY+elsewhere&status=completed" in page.url

    spent = cli.json("spend", "--by", "workflow", "--by", "model", "--sub-runs")
    page.goto(dashboard.url, wait_until="commit")
    expect(page.locator("#today .total")).to_have_text(cost(spent["total"]))
    page.keyboard.press("s")
    headline(page, spent["total"])
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    (row,) = csv.DictReader(download.value.path().read_text().splitlines())
    assert (row["workflow"], row["cost_usd"]) == ("fix", spent["total"]["cost_usd"])
    page.locator("#together summary").click()
    expect(page.locator("#together tr").last).to_contain_text(cost(spent["total"]))
    page.get_by_label("node", exact=True).check()
    page.locator(".ranking a", has_text="build").click()
    (build,) = cli.json("spend", "--where", "node=build")["rows"]
    expect(page.locator(f"#run-{run_id} .price")).to_have_text(cost(build["usage"]))

    page.set_viewport_size({"width": 390, "height": 800})
    for path in ("", "runs", "start", "spend", f"runs/{run_id}?node=agent"):
        page.goto(home + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 390, path


def test_embedded_it_follows_other_commands_outlasts_a_restart_and_refuses_a_stale_answer(
    cli, page
):
    options = {"form": "multi_select", "options": [{"id": "a"}, {"id": "b"}, {"id": "c"}]}
    write_workflow(
        cli,
        "asks",
        {"id": "first", "approval": {"message": "First?"}},
        {"id": "second", "depends_on": ["first"], "approval": {"message": "Second?"}},
        {"id": "which", "depends_on": ["second"], "wait": {"attention": "Which?", **options}},
        bash(
            "work",
            "echo begun $which.output",
            once("work", 'until [ -e "$HOME/go" ]; do sleep 0.1; done'),
            depends_on=["which"],
        ),
    )
    dashboard = Dashboard(cli).start()
    dashboard.process.wait_for("opened file:")
    page.goto(dashboard.process.stderr.partition("opened ")[2].split()[0], wait_until="commit")
    expect(page.locator("#calm")).to_be_visible()
    cli("run", "asks", status=3)
    expect(page.locator(".question")).to_have_text("First?")
    page.get_by_label("Add a comment").fill("meant for the first")

    page.route("**/", lambda route: route.abort())
    dashboard.process.send(signal.SIGTERM)
    dashboard.process.finish()
    expect(page.locator("#outage")).to_contain_text("Reconnecting")
    cli("approve", "last", status=3)
    dashboard.start()
    answer(page, "Approve")
    expect(page.locator("#refusal")).to_contain_text("question")
    page.unroute("**/")
    expect(page.locator(".question")).to_have_text("Second?")
    expect(page.locator("#outage")).to_be_hidden()
    expect(page.get_by_label("Add a comment")).to_have_value("")

    answer(page, "Approve")
    page.get_by_label("a", exact=True).check()
    page.get_by_label("c", exact=True).check()
    answer(page, "Answer")
    page.locator("#running .doing a").click()
    expect(page.locator(".transcript")).to_contain_text('"decisions":["a","c"]')
    dashboard.process.send(signal.SIGTERM)
    dashboard.process.finish()
    cli.write(f"{cli.env['HOME']}/go", "")
    run = cli.json("watch", "last")
    assert run["status"] == "completed"
    assert [each["comment"] for each in run["answers"]] == ["", "", ""]


def test_shared_each_visitor_has_their_role_and_it_waits_for_the_services(cli, page, tmp_path):
    asks = {"id": "ask", "approval": {"message": "Go?"}}
    write_workflow(cli, "asks", asks, bash("work", spend(500, 20), depends_on=["ask"]))
    tokens = "the-operator operate\nthe-payer spend\nthe-team run team=web\n"
    accepted = cli.write("accepted", f"{tokens}the-reader read\n")
    cli.env["RUNTALLY_ACCEPTED_TOKENS_FILE"] = str(accepted)
    _, executor = cli.serve(token="the-operator")
    cli("run", "asks", "--empty", status=3)
    cert, key = Authority(tmp_path / "tls").issue("dashboard")
    dashboard = Dashboard(cli)
    url = f"https://{dashboard.address}"
    dashboard.start("--url", url, "--tls-cert", cert, "--tls-key", key)

    def sign_in(token):
        page.get_by_label("Token").fill(token)
        page.get_by_label("Name", exact=False).last.fill("Ada")
        button(page, "Sign in").click()

    assert page.goto(url).status == 401
    sign_in("a-wrong-one")
    expect(page.locator("#refusal")).to_contain_text("does not accept")
    sign_in("the-reader")
    answer(page, "Approve")
    expect(page.locator("#refusal")).to_contain_text("the token has read")
    (cookie,) = page.context.cookies()
    assert cookie["httpOnly"] and cookie["secure"] and page.url == url + cookie["path"]

    executor.kill()
    expect(page.locator("#outage")).to_contain_text("executor")
    expect(page.locator(".question")).to_have_text("Go?")
    executor.start()
    expect(page.locator("#outage")).to_be_hidden()

    accepted.write_text(tokens)
    sign_in("the-operator")
    answer(page, "Approve")
    expect(page.locator("#completed")).to_contain_text("asks")
    assert cli.json("show", "last")["answers"][0]["by"] == "Ada"
    (cookie,) = page.context.cookies(page.url)
    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    page.context.add_cookies([cookie])
    assert page.reload().status == 401

    sign_in("the-team")
    expect(page.locator("#calm")).to_contain_text("No runs yet")
    cli("run", "asks", "--empty", status=3, env={"RUNTALLY_TOKEN": "the-team"})
    expect(page.locator(".question")).to_have_text("Go?")
    expect(page.locator("#completed")).to_have_count(0)
    button(page, "Sign out").click()

    sign_in("the-payer")
    expect(page.locator("h1")).to_have_text("Spend")
    expect(page.get_by_role("link", name="Runs", exact=True)).to_have_count(0)
    page.get_by_role("link", name="Costliest runs").click()
    expect(page.locator("li.entry")).to_contain_text("asks")
    page.goto(f"{url}/runs", wait_until="commit")
    expect(page.locator("#error")).to_contain_text("the token has spend")
