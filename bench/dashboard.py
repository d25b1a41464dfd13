"""The dashboard in Chromium, on a long history: how soon pages and changes show, and their cost.

`python -m bench.dashboard RUNS` measures embedded mode alone, on a history of that size.
"""

import asyncio
import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from bench import ledger
from bench.features import WORK, chain_of, require
from bench.projects import ROOT
from bench.timings import interleaved, median_and_spread, print_table
from executor_service.app import SCHEMA
from executor_service.delivery.run_writer import creation
from executor_service.lifecycle.run import Request, Run, Status
from executor_service.store import files
from runtally.client import Client, status_name
from runtally.reports.run_times import seconds
from runtally_api.executor.v1.executor_pb2 import RunMetadata, WorkflowFiles
from service_kit.database import Database, sqlite_url
from service_kit.migrations import ensure_schema
from tests.support.cli import TOKEN, Cli
from tests.support.dashboard import Dashboard, chromium
from tests.support.models import scrubbed_environment
from tests.support.postgres import Postgres

GATE = {"id": "gate", "approval": {"message": "Go?"}}
# Long enough for the pages to be calm again.
CALM_SECONDS = 6
_SHOWN_AT = """selector => new Promise(resolve => {
    const look = () => document.querySelector(selector) && resolve(Date.now() / 1000);
    const anything = {subtree: true, childList: true, attributes: true};
    new MutationObserver(look).observe(document, anything);
    look();
})"""


def compare(postgres: Postgres, rounds: int) -> None:
    embedded = measure(None, 100_000, 1000, rounds)
    served = measure(postgres.create_database(), 100_000, 1000, rounds)
    rows = [
        [title, *(median_and_spread(each[title]) for each in (embedded, served))]
        for title in served
    ]
    print_table(["Dashboard, with 100,000 runs of 10 responses", "Embedded", "PostgreSQL"], rows)


def measure(served_url: str | None, runs: int, nodes: int, rounds: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        env = scrubbed_environment(folder, "") | {"PYTHONPATH": str(ROOT)}
        cli = stack.enter_context(Cli(folder, env))
        cli.home.mkdir(mode=0o700)
        urls = [served_url or sqlite_url(cli.home / f"{s}.db") for s in ("executor", "accounting")]
        asyncio.run(_fill(*urls, runs))
        addresses = [s.address for s in reversed(cli.serve(db=served_url))] if served_url else []
        client = stack.enter_context(Client(*addresses or ["", ""], token=TOKEN, home=cli.home))
        large = client.start(_files(chain_of(WORK, nodes)), empty=True, wait=True).run_id
        dashboard = Dashboard(cli).start()
        with chromium() as browser:
            page = browser.new_page()
            page.goto(dashboard.link)
            home = page.url.removesuffix("/")
            paths = {
                "Now": "/",
                "Runs": "/runs",
                "A search that finds nothing": "/runs?q=nowhere",
                "A source with no runs": "/runs?source=codex",
                "Spend": "/spend",
                "Spend by node": "/spend?by=node",
                "The runs of one node": "/spend/runs?where=node=flow-3-step-1",
                "The runs of one bar": "/spend/runs?where=workflow=flow-3",
                "The runs of the whole month": "/spend/runs",
                f"A run of {nodes:,} nodes": f"/runs/{large}",
                "The same with a node open": f"/runs/{large}?node=n1",
            }
            loads = {
                f"{title}: loaded, s": lambda path=path: _load(page, home + path)
                for title, path in paths.items()
            }
            samples = interleaved(loads, rounds)
            samples |= _changes(page, home, client, rounds)
        return samples | _slowing(dashboard, client, nodes, rounds)


def _files(nodes: list[dict[str, Any]]) -> WorkflowFiles:
    return WorkflowFiles(files={"timed.yaml": json.dumps({"name": "timed", "nodes": nodes})})


def _old_id(number: int) -> str:
    return f"{number * 2654435761 % 2**32:08x}{number:024x}"


async def _fill(executor_url: str, accounting_url: str, runs: int) -> None:
    """Completed runs over the last 28 days."""
    now, source = int(time.time()), files.Files.of(_files(chain_of(WORK, 10)).files)
    times = [now - 28 * 86_400 * (runs - number) // runs for number in range(runs)]
    events = (
        event
        for number, at in enumerate(times)
        for event in ledger._run(_old_id(number), 10, at, number * 379 % 1000)
    )
    async with ledger._ledger(accounting_url) as accounting:
        await ledger._send(accounting, ledger._requests(events))
    totals = RunMetadata(usage={"complete": True}).SerializeToString()

    def run(number: int) -> Run:
        return Run(
            id=_old_id(number),
            root_id=_old_id(number),
            workflow=f"flow-{number * 379 % 20}",
            files_digest=source.digest,
            request=Request("", f"Fix issue {number}: tax is rounded twice on refunds"),
            status=Status.COMPLETED,
            invocation=1,
            totals=totals,
            **dict.fromkeys(("created_at", "updated_at", "queued_at"), times[number]),
        )

    with closing(Database(executor_url)) as database:
        await ensure_schema(database, SCHEMA)
        for first in range(0, runs, 500):
            batch = [run(number) for number in range(first, min(runs, first + 500))]
            await database.commit([files.insertion([source]), creation(batch)])


def _load(page: Any, url: str) -> float:
    """Until it is laid out and its script has run."""
    page.goto("about:blank")
    # The server may still be drawing the last page for its stream.
    time.sleep(0.5)
    require(page.goto(url).ok, f"{url} was refused")
    return page.evaluate("document.body.offsetHeight && performance.now() / 1000")


def _changes(page: Any, home: str, client: Client, rounds: int) -> dict[str, list[float]]:
    """From the time that the executor gave a change, until the page shows it."""

    def shown_at(selector: str) -> float:
        return page.evaluate(_SHOWN_AT, selector)

    gates, ends = [], []
    for _ in range(rounds):
        page.goto(f"{home}/")
        first = {"id": "first", "bash": f"sleep {CALM_SECONDS}"}
        run = client.start(_files([first, GATE | {"depends_on": ["first"]}]), empty=True)
        at = shown_at(f"#needs-{run.run_id}")
        gates.append(at - seconds(client.get(run.run_id).run.updated_at))
        client.cancel(run.run_id, wait=True)

        first = {"id": "first", "bash": f"sleep {CALM_SECONDS}; echo $EPOCHREALTIME"}
        run = client.start(_files([first, {"id": "other", "bash": "sleep 60"}]), empty=True)
        page.goto(f"{home}/runs/{run.run_id}")
        ends.append(shown_at("#graph .node.completed") - float(client.output(run.run_id, "first")))
        client.cancel(run.run_id, wait=True)
    return {"A new gate shows on Now, s": gates, "A node's end shows in the graph, s": ends}


def _slowing(
    dashboard: Dashboard, client: Client, nodes: int, rounds: int
) -> dict[str, list[float]]:
    """The pages' streams are read and dropped, so that no browser competes for the processor."""
    session, home = dashboard.signed_in()
    chain = [
        {"id": f"n{n}", "bash": "true", "depends_on": [f"n{n - 1}" if n else "gate"]}
        for n in range(nodes)
    ]

    def seconds_with(pages: bool) -> float:
        run = client.start(_files([GATE, *chain]), empty=True, wait=True)
        paths = ["/", "/runs", "/spend", f"/runs/{run.run_id}"] * 10
        paths += [f"/runs/{_old_id(number)}" for number in range(10)]
        with _open(session, [home + path for path in paths] if pages else []):
            time.sleep(CALM_SECONDS)
            began = time.perf_counter()
            run = client.decide(run.run_id, "approve", wait=True)
            require(status_name(run) == "completed", run.error)
            return time.perf_counter() - began

    title = f"A chain of {nodes:,} shell steps"
    measures = {
        f"{title}, s": lambda: seconds_with(False),
        "The same with 50 pages open, 10 of them its own, s": lambda: seconds_with(True),
    }
    return interleaved(measures, rounds)


@contextmanager
def _open(session: Any, urls: list[str]) -> Iterator[None]:
    def read(stream: Any) -> None:
        with suppress(OSError), stream:
            for _ in stream.iter_content(None):
                pass

    streams = [
        session.get(url, headers={"accept": "text/event-stream"}, stream=True) for url in urls
    ]
    require(all(stream.ok for stream in streams), "a page was refused")
    for stream in streams:
        threading.Thread(target=read, args=(stream,), daemon=True).start()
    try:
        yield
    finally:
        for stream in streams:
            stream.raw.shutdown()


if __name__ == "__main__":
    figures = measure(None, int(sys.argv[1]), 1000, rounds=2).items()
    print_table(["Dashboard", "Embedded"], [[t, median_and_spread(s)] for t, s in figures])
