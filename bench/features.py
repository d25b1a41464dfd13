"""Each feature through each interface, at one size and at ten times that."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.ours import check
from bench.projects import environment
from bench.timings import print_table, rounded
from executor_service.app import SCHEMA
from executor_service.delivery.run_writer import creation
from executor_service.lifecycle.run import Request, Run, Status
from runtally.client import Client
from runtally.home_files import default_database_url
from service_kit.database import Database
from service_kit.migrations import ensure_schema
from tests.support.archon import Archon, spent
from tests.support.cli import RUNTALLY, TOKEN, Cli
from tests.support.postgres import Postgres

WORK = "bench.steps:work"
# From a small process, because a child's peak memory starts at its parent's.
_MEASURE = """
import os, sys, time
began = time.perf_counter()
_, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(time.perf_counter() - began, used.ru_maxrss / 1024, file=sys.stderr)
sys.exit(bool(status))
"""


@dataclass
class Project:
    folder: Path
    env: dict[str, str]
    database_url: str
    seconds: float = 0.0
    megabytes: float = 0.0
    client_seconds: float = 0.0

    def workflow(self, name: str, nodes: list[dict[str, Any]], **keys: Any) -> None:
        path = self.folder / ".runtally" / "workflows" / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"name": name, "nodes": nodes, **keys}, indent=1))

    def command(self, *arguments: object) -> str:
        """Runs it, and notes its time and peak memory."""
        command = [sys.executable, "-S", "-c", _MEASURE, *RUNTALLY, *map(str, arguments)]
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
            env = self.env
            status = subprocess.call(command, cwd=self.folder, env=env, stdout=output, stderr=log)
            output.seek(0)
            log.seek(0)
            lines = log.read().splitlines()
            require(status == 0, lines[-20:])
            self.seconds, self.megabytes = map(float, lines[-1].split())
            return output.read()

    def call(self, work: Callable[[Client], object]) -> None:
        """If there are servers, does the like through the Python client and notes its time."""
        if executor := self.env.get("RUNTALLY_EXECUTOR"):
            with Client(executor, self.env["RUNTALLY_ACCOUNTING"], token=TOKEN) as client:
                began = time.perf_counter()
                work(client)
                self.client_seconds = time.perf_counter() - began

    def run_once(self, nodes: list[dict[str, Any]], responses: int, **keys: Any) -> str:
        self.workflow("timed", nodes, **keys)
        run = json.loads(self.command("run", "timed", responses, "--json"))
        usage = run["metadata"]["usage"]
        require((usage["input_tokens"], usage["cost_complete"]) == (40 * responses, True), usage)
        return run["run_id"]

    def run(self, nodes: list[dict[str, Any]], responses: int, **keys: Any) -> None:
        def start(client: Client) -> None:
            check(client.start("again", str(responses), project=self.folder, wait=True), responses)

        self.run_once(nodes, responses, **keys)
        # Another file, so that the executor has not loaded it yet.
        self.workflow("again", nodes, **keys)
        self.call(start)


Measure = Callable[[Project, int], None]


def require(holds: bool, otherwise: object) -> None:
    if not holds:
        raise AssertionError(f"wrong answer: {otherwise}")


def chain_of(function: str, size: int) -> list[dict[str, Any]]:
    return [
        {"id": f"n{n}", "call": function, "depends_on": [f"n{n - 1}"] * (n > 0)}
        for n in range(size)
    ]


def _chain(project: Project, size: int) -> None:
    project.run(chain_of(WORK, size), size)


def _wide(project: Project, size: int) -> None:
    nodes = [{"id": f"n{n}", "call": WORK} for n in range(size - 1)]
    project.run(
        [*nodes, {"id": "join", "call": WORK, "depends_on": [n["id"] for n in nodes]}], size
    )


def _fan_out(project: Project, size: int, **keys: Any) -> None:
    project.workflow("child", [{"id": "work", "call": WORK}], mutates_checkout=False)
    each = {"workflow": "child", "depends_on": ["list"], "fan_out": {"items": "$list.output"}}
    project.run([{"id": "list", "call": "bench.steps:items"}, {"id": "each", **each}], size, **keys)


def _budgeted_fan_out(project: Project, size: int) -> None:
    _fan_out(project, size, budget={"max_cost_usd": 100})


def _loop(project: Project, size: int) -> None:
    body = [{"id": "step", "call": "bench.steps:until_the_last_iteration"}]
    group = {"max_iterations": size, "until": "DONE", "nodes": body}
    project.run([{"id": "loop", "loop_group": group}], size)


def _megabytes(project: Project, size: int) -> None:
    project.run(chain_of("bench.steps:megabyte", size), size)


def _chatty(project: Project, size: int) -> None:
    project.run(chain_of("bench.steps:chatty", 1), size)


def _after_a_chain(*arguments: str, ask: Callable[[Client, str], int] | None = None) -> Measure:
    def read(project: Project, size: int) -> None:
        run_id = project.run_once(chain_of(WORK, size), size)
        text = project.command(*arguments)
        require(f"{40 * size:,}" in text, text[:500])
        if ask:
            project.call(lambda client: require(ask(client, run_id) == 40 * size, arguments))

    return read


def _tokens(client: Client, run_id: str) -> int:
    return client.get(run_id).usage.input_tokens


def _listing(project: Project, size: int) -> None:
    request, status = Request("timed"), Status.COMPLETED
    same: dict[str, Any] = {"workflow": "timed", "files_digest": "", "request": request}
    ids = [f"{number:032x}" for number in range(size)]
    stored = [Run(id=n, root_id=n, status=status, created_at=0, updated_at=0, **same) for n in ids]

    async def fill(database: Database) -> None:
        await ensure_schema(database, SCHEMA)
        await database.commit([creation(stored)])

    with closing(Database(project.database_url)) as database:
        asyncio.run(fill(database))
    project.command("runs")
    newest = json.loads(project.command("runs", "--json"))[0]
    require(newest["run_id"] == ids[-1], newest)
    project.call(lambda client: require(client.list()[0].run_id == ids[-1], "the newest run"))


def _import(project: Project, size: int) -> None:
    source = Archon(project.folder / "archon.db")
    for _ in range(size):
        run_id = source.run("old", "completed")
        for step in range(5):
            source.call(run_id, f"n{step}", spent(40, 4, "claude-sonnet-4-6"))
    project.command("import", "archon", source.location)
    total = json.loads(replace(project).command("spend", "--json"))["total"]
    require(total["input_tokens"] == 200 * size, total)


FEATURES: dict[str, tuple[Measure, int]] = {
    "A chain of N `call` nodes": (_chain, 1000),
    "N nodes side by side": (_wide, 1000),
    "A loop of N iterations": (_loop, 1000),
    "A fan-out of N sub-runs": (_fan_out, 100),
    "The same under a budget": (_budgeted_fan_out, 100),
    "N outputs of 1 MB": (_megabytes, 10),
    "A call with N usage reports": (_chatty, 10_000),
    "`show` of N nodes": (_after_a_chain("show", "last", ask=_tokens), 1000),
    "`report` of N nodes, Markdown": (_after_a_chain("report", "last"), 1000),
    "The same as HTML": (_after_a_chain("report", "last", "--format", "html"), 1000),
    "`spend --by node` of N nodes": (_after_a_chain("spend", "--by", "node"), 1000),
    "`runs` among N": (_listing, 10_000),
    "`import archon` of N runs of 5 nodes": (_import, 200),
}


def compare(postgres: Postgres) -> None:
    rows = []
    for title, (measure, size) in FEATURES.items():
        sizes = (size, size * 10)
        embedded = [measured(measure, each) for each in sizes]
        served = [measured(measure, each, postgres) for each in sizes]
        rows.append(
            [
                title,
                f"{size:,}",
                *(f"{rounded(each.seconds)} s, {each.megabytes:.0f} MB" for each in embedded),
                " / ".join(rounded(each.seconds) for each in served),
                " / ".join(rounded(each.client_seconds) for each in served if each.client_seconds),
            ]
        )
    commands = ["Embedded, at N", "At 10 N", "Served, s at N / 10 N"]
    print_table(["Feature", "N", *commands, "Python client, s"], rows)


def measured(measure: Measure, size: int, postgres: Postgres | None = None) -> Project:
    """Embedded on SQLite, or through two servers if there is a PostgreSQL for them."""
    with tempfile.TemporaryDirectory() as name, Cli(Path(name), environment(Path(name))) as cli:
        project = Project(cli.project, cli.env, default_database_url(cli.home, "executor"))
        if postgres:
            project.database_url = postgres.create_database()
            cli.serve(db=project.database_url)
        measure(project, size)
    return project
