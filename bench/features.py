"""Each feature through the command line, at one size and at ten times that."""

import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.projects import environment
from bench.timings import print_table, rounded
from executor_service.app import SCHEMA
from executor_service.store import runs
from executor_service.store.run import Request, Run, Status
from executor_service.store.statements import run_in
from runtally.home_files import default_database_url
from service_kit.database import Database
from service_kit.migrations import ensure_schema
from tests.support.archon import Archon, spent
from tests.support.cli import RUNTALLY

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
    seconds: float = 0.0
    megabytes: float = 0.0

    def workflow(self, name: str, nodes: list[dict[str, Any]], **keys: Any) -> None:
        path = self.folder / ".runtally" / "workflows" / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"name": name, "nodes": nodes, **keys}, indent=1))

    def command(self, *arguments: object) -> str:
        """Runs it, and notes its time and peak memory."""
        command = [sys.executable, "-S", "-c", _MEASURE, *RUNTALLY, *map(str, arguments)]
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
            env = environment(self.folder)
            status = subprocess.call(command, cwd=self.folder, env=env, stdout=output, stderr=log)
            output.seek(0)
            log.seek(0)
            lines = log.read().splitlines()
            require(status == 0, lines[-20:])
            self.seconds, self.megabytes = map(float, lines[-1].split())
            return output.read()

    def run(self, nodes: list[dict[str, Any]], responses: int, **keys: Any) -> None:
        self.workflow("timed", nodes, **keys)
        usage = json.loads(self.command("run", "timed", responses, "--json"))["metadata"]["usage"]
        require((usage["input_tokens"], usage["cost_complete"]) == (40 * responses, True), usage)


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


def _after_a_chain(*arguments: str) -> Callable[[Project, int], None]:
    def read(project: Project, size: int) -> None:
        _chain(project, size)
        text = project.command(*arguments)
        require(f"{40 * size:,}" in text, text[:500])

    return read


def _listing(project: Project, size: int) -> None:
    request, status = Request("timed"), Status.COMPLETED
    same: dict[str, Any] = {"workflow": "timed", "files_digest": "", "request": request}
    ids = [f"{number:032x}" for number in range(size)]
    stored = [Run(id=n, root_id=n, status=status, created_at=0, updated_at=0, **same) for n in ids]

    async def fill(database: Database) -> None:
        await ensure_schema(database, SCHEMA)
        await database.write(run_in, [runs.insertion(run) for run in stored])

    with closing(Database(default_database_url(project.folder / "home", "executor"))) as database:
        asyncio.run(fill(database))
    project.command("runs")
    newest = json.loads(project.command("runs", "--json"))[0]
    require(newest["run_id"] == ids[-1], newest)


def _import(project: Project, size: int) -> None:
    source = Archon(project.folder / "archon.db")
    for _ in range(size):
        run_id = source.run("old", "completed")
        for step in range(5):
            source.call(run_id, f"n{step}", spent(40, 4, "claude-sonnet-4-6"))
    project.command("import", "archon", source.location)
    total = json.loads(Project(project.folder).command("spend", "--json"))["total"]
    require(total["input_tokens"] == 200 * size, total)


FEATURES: dict[str, tuple[Callable[[Project, int], None], int]] = {
    "A chain of N `call` nodes": (_chain, 1000),
    "N nodes side by side": (_wide, 1000),
    "A loop of N iterations": (_loop, 1000),
    "A fan-out of N sub-runs": (_fan_out, 100),
    "The same under a budget": (_budgeted_fan_out, 100),
    "N outputs of 1 MB": (_megabytes, 10),
    "A call with N usage reports": (_chatty, 10_000),
    "`show` of N nodes": (_after_a_chain("show", "last"), 1000),
    "`report` of N nodes, Markdown": (_after_a_chain("report", "last"), 1000),
    "The same as HTML": (_after_a_chain("report", "last", "--format", "html"), 1000),
    "`spend --by node` of N nodes": (_after_a_chain("spend", "--by", "node"), 1000),
    "`runs` among N": (_listing, 10_000),
    "`import archon` of N runs of 5 nodes": (_import, 200),
}


def compare() -> None:
    rows = []
    for title, (measure, size) in FEATURES.items():
        row = [title, f"{size:,}"]
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                measure(project := Project(Path(folder)), size * scale)
            row.append(f"{rounded(project.seconds)} s, {project.megabytes:.0f} MB")
        rows.append(row)
    print_table(["Command line, whole process", "N", "At N", "At 10 N"], rows)
