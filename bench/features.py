"""Each feature through each interface, at one size and at ten times that.

A scenario sets up one project and may time several commands in it, each of which is a row.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bench.projects import environment
from bench.timings import print_table, rounded
from executor_service.app import SCHEMA
from executor_service.delivery.run_writer import creation
from executor_service.lifecycle.run import Request, Run, Status
from runtally.client import AsyncClient, Client, status_name
from runtally.home_files import default_database_url
from runtally_api.accounting.v1.spend_pb2 import VerifyLedgerRequest
from runtally_api.executor.v1 import executor_pb2 as pb
from service_kit.database import Database
from service_kit.migrations import ensure_schema
from tests.support.archon import Archon, spent
from tests.support.cli import TOKEN, Cli
from tests.support.postgres import Postgres

WORK = "bench.steps:work"
# From a small process, because a child's peak memory starts at its parent's.
_MEASURE = """
import os, sys, time
began = time.perf_counter()
command = [os.path.join(os.path.dirname(sys.executable), "runtally"), *sys.argv[1:]]
_, status, used = os.wait4(os.spawnv(os.P_NOWAIT, command[0], command), 0)
seconds = time.perf_counter() - began
print(seconds, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""
_PAUSED = 3
_LONGEST_SECONDS = 600

Nodes = list[dict[str, Any]]


@dataclass
class Figures:
    """Zero where a row was not measured that way."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    megabytes: float = 0.0
    client_seconds: float = 0.0


class Project:
    def __init__(self, cli: Cli, database_url: str) -> None:
        self.cli = cli
        self.database_url = database_url
        self.is_served = "RUNTALLY_EXECUTOR" in cli.env
        self.rows: dict[str, Figures] = defaultdict(Figures)

    def workflow(self, name: str, nodes: Nodes, **keys: Any) -> None:
        text = json.dumps({"name": name, "nodes": nodes, **keys}, indent=1)
        self.cli.write(f".runtally/workflows/{name}.yaml", text)

    def command(self, row: str, *arguments: object, status: int = 0) -> str:
        """Runs it, and notes its time and peak memory."""
        process = self.cli.spawn(*arguments, program=[sys.executable, "-S", "-c", _MEASURE])
        finished, figures = process.finish(status, _LONGEST_SECONDS), self.rows[row]
        used = map(float, finished.stderr.splitlines()[-1].split())
        figures.seconds, figures.cpu_seconds, figures.megabytes = used
        return finished.stdout

    def call(self, row: str, work: Callable[[Client], object], expected: object) -> None:
        """If there are servers, does the like through the Python client and notes its time."""
        if self.is_served:
            addresses = (self.cli.env["RUNTALLY_EXECUTOR"], self.cli.env["RUNTALLY_ACCOUNTING"])
            with Client(*addresses, token=TOKEN, on_warning=lambda _: None) as client:
                began = time.perf_counter()
                found = work(client)
                self.rows[row].client_seconds = time.perf_counter() - began
            require(found == expected, (row, found))

    def follow(self, row: str, *arguments: object, responses: int, status: int = 0) -> str:
        """A command that prints a run, whose total is checked. Returns the run's id."""
        run = json.loads(self.command(row, *arguments, "--json", status=status))
        usage = run["metadata"]["usage"]
        require((usage["input_tokens"], usage["cost_complete"]) == (40 * responses, True), usage)
        return run["run_id"]

    def run(self, row: str, nodes: Nodes, size: int, **keys: Any) -> str:
        """Returns the id of the command's run. The client's is then its "last"."""
        status = _PAUSED if "wait" in nodes[-1] else 0
        self.workflow("timed", nodes, **keys)
        run_id = self.follow(row, "run", "timed", size, "--no-wait", responses=size, status=status)
        # Another file, so that the executor has not loaded it yet.
        self.workflow("again", nodes, **keys)
        self.call(row, lambda client: _responses(self.start(client, size)), size)
        return run_id

    def start(self, client: Client, size: int) -> pb.Run:
        return client.start("again", str(size), project=self.cli.project, wait=True)


Scenario = Callable[[Project, int], None]


def require(holds: bool, otherwise: object) -> None:
    if not holds:
        raise AssertionError(f"wrong answer: {otherwise}")


def chain_of(function: str, size: int) -> Nodes:
    return [
        {"id": f"n{n}", "call": function, "depends_on": [f"n{n - 1}"] * (n > 0)}
        for n in range(size)
    ]


def _then_a_wait(nodes: Nodes) -> Nodes:
    wait = {"event": "go", "deadline_ms": 3_600_000}
    return [*nodes, {"id": "end", "wait": wait, "depends_on": [nodes[-1]["id"]]}]


def _responses(run: pb.Run) -> float | None:
    usage = run.metadata.usage
    return usage.input_tokens / 40 if usage.cost_complete else None


def _chain(project: Project, size: int) -> None:
    run_id = project.run("A chain of N `call` nodes", _then_a_wait(chain_of(WORK, size)), size)
    readings = {
        "`show` of it": ("show", run_id),
        "`report` of it, Markdown": ("report", run_id),
        "The same as HTML": ("report", run_id, "--format", "html"),
        "`spend --by node` of it": ("spend", "--by", "node", "--where", f"run={run_id}"),
    }
    for row, arguments in readings.items():
        require(f"{40 * size:,}" in project.command(row, *arguments), row)
    project.call("`show` of it", lambda client: client.get(run_id).usage.input_tokens, 40 * size)

    row, request = "`ledger verify` after it", VerifyLedgerRequest()
    project.command(row, "ledger", "verify")
    verify = partial(Client.call, work=lambda client: client.accounting.VerifyLedger(request))
    project.call(row, lambda client: verify(client).audit.difference_count, 0)

    # The command goes on with the client's run, if there is one, and the client with the command's.
    last, node = project.cli.json("runs")[0]["run_id"], f"n{size - 1}"
    row, again = "`resume --from` its last node", ("--from", node, "--no-wait")
    project.follow(row, "resume", last, *again, responses=size + 1, status=_PAUSED)
    resume = partial(Client.resume, run_id=run_id, from_node=node, wait=True)
    project.call(row, lambda client: _responses(resume(client)), size + 1)

    row = "`signal` to the wait at its end"
    project.follow(row, "signal", last, "go", responses=size + 1)
    project.call(row, lambda client: _responses(client.signal(run_id, "go", wait=True)), size + 1)

    row = "`fork` from its last node"
    project.follow(row, "fork", last, *again, responses=1, status=_PAUSED)
    project.call(row, lambda client: _responses(client.fork(run_id, node, wait=True)), 1)


def _wide(project: Project, size: int) -> None:
    nodes = [{"id": f"n{n}", "call": WORK} for n in range(size - 1)]
    join = {"id": "join", "call": WORK, "depends_on": [node["id"] for node in nodes]}
    project.run("N nodes side by side", [*nodes, join], size)


def _loop(project: Project, size: int) -> None:
    body = [{"id": "step", "call": "bench.steps:until_the_last_iteration"}]
    group = {"max_iterations": size, "until": "DONE", "nodes": body}
    project.run("A loop of N iterations", [{"id": "loop", "loop_group": group}], size)


def _fan_out(project: Project, size: int) -> None:
    project.workflow("child", [{"id": "work", "call": WORK}], mutates_checkout=False)
    each = {"workflow": "child", "depends_on": ["list"], "fan_out": {"items": "$list.output"}}
    nodes = [{"id": "list", "call": "bench.steps:items"}, {"id": "each", **each}]
    project.run("A fan-out of N sub-runs", nodes, size)

    async def runs_in_the_feed(client: AsyncClient) -> int:
        feed, seen = client.executor.WatchChanges(pb.WatchChangesRequest()), set[str]()
        await feed.read()
        run = await client.start("again", str(size), project=project.cli.project)
        ending = asyncio.create_task(client.wait(run.run_id))
        while len(seen) <= size:
            seen.update((await feed.read()).run_ids)
        await ending
        return len(seen)

    row = "The same, until the change feed has told of each"
    project.call(row, lambda client: client.call(runs_in_the_feed), size + 1)
    project.run("The same under a budget", nodes, size, budget={"max_cost_usd": 100})


def _megabytes(project: Project, size: int) -> None:
    nodes = _then_a_wait(chain_of("bench.steps:megabyte", size))
    run_id = project.run("N outputs of 1 MB", nodes, size)
    row, last = "`cancel` of that run", project.cli.json("runs")[0]["run_id"]
    require("cancelled" in project.command(row, "cancel", last), row)
    project.call(row, lambda client: status_name(client.cancel(run_id, wait=True)), "cancelled")

    project.command("`prune` of it", "prune", "--older-than", 0)
    left = sum(file.stat().st_size for file in project.cli.home.glob("*.db*"))
    require(project.is_served or left < 2 * 10**6, f"{left:,} bytes are left after the prune")


def _chatty(project: Project, size: int) -> None:
    project.run("A call with N usage reports", chain_of("bench.steps:chatty", 1), size)


def _diff(project: Project, size: int) -> None:
    script = f"for n in $(seq {size}); do echo $n > file$n; done"
    project.workflow("writes", [{"id": "write", "bash": script}])
    project.cli.make_repository()
    run_id = project.cli.json("run", "writes", "--directory", project.cli.project)["run_id"]
    row = "`diff` of N new files"
    require(project.command(row, "diff", run_id).count("diff --git") == size, row)
    project.call(row, lambda client: client.diff(run_id).count("diff --git"), size)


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
    project.cli("runs")
    row = "`runs` among N"
    newest = json.loads(project.command(row, "runs", "--json"))[0]
    require(newest["run_id"] == ids[-1], newest)
    project.call(row, lambda client: client.list()[0].run_id, ids[-1])


def _import(project: Project, size: int) -> None:
    source = Archon(project.cli.project / "archon.db")
    for _ in range(size):
        run_id = source.run("old", "completed")
        for step in range(5):
            source.call(run_id, f"n{step}", spent(40, 4, "claude-sonnet-4-6"))
    project.command("`import archon` of N runs of 5 nodes", "import", "archon", source.location)
    total = project.cli.json("spend")["total"]
    require(total["input_tokens"] == 200 * size, total)


# Each with its N.
SCENARIOS: dict[Scenario, int] = {
    _chain: 400,
    _wide: 400,
    _loop: 400,
    _fan_out: 50,
    _megabytes: 10,
    _chatty: 4000,
    _diff: 300,
    _listing: 5000,
    _import: 100,
}


def compare(postgres: Postgres) -> None:
    table = []
    for scenario, size in SCENARIOS.items():
        print(scenario.__name__.strip("_"), file=sys.stderr)
        sizes = (size, size * 10)
        embedded = [measured(scenario, each) for each in sizes]
        served = [measured(scenario, each, postgres) for each in sizes]
        table += [
            [
                row,
                f"{size:,}",
                *(_time_and_memory(rows[row]) for rows in embedded),
                _both([rows[row].seconds for rows in served]),
                _both([rows[row].client_seconds for rows in served]),
            ]
            for row in served[0]
        ]
    commands = ["Embedded, at N", "At 10 N", "Served, s at N / 10 N"]
    print_table(["Feature", "N", *commands, "Python client, s"], table)


def _time_and_memory(figures: Figures) -> str:
    if not figures.seconds:
        return ""
    cpu = f"{rounded(figures.cpu_seconds)} of CPU"
    return f"{rounded(figures.seconds)} s ({cpu}), {figures.megabytes:.0f} MB"


def _both(seconds: list[float]) -> str:
    return " / ".join(map(rounded, filter(None, seconds)))


def measured(scenario: Scenario, size: int, postgres: Postgres | None = None) -> dict[str, Figures]:
    """Embedded on SQLite, or through two servers if there is a PostgreSQL for them."""
    with tempfile.TemporaryDirectory() as name, Cli(Path(name), environment(Path(name))) as cli:
        url = default_database_url(cli.home, "executor")
        if postgres:
            cli.serve(db=(url := postgres.create_database()))
        scenario(project := Project(cli, url), size)
    return project.rows
