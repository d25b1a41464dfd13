"""Whole commands that run real agents against the stand-in, beside Archon if a checkout is named.

Both get the same workflow files, the same Claude Code and an environment with nothing of this
machine's. Archon, run from its source, takes the Codex that is in its own node_modules.
"""

import json
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import psutil

from bench.snapshots import FILES, fill_checkout
from bench.timings import interleaved, median_and_spread, print_table, rounded
from executor_service.processes.ending import send_signals
from executor_service.providers.claude.options import claude_program
from tests.support.calls import AGENTS, MODELS, directive
from tests.support.cli import RUNTALLY, Cli
from tests.support.models import ModelServer, scrubbed_environment
from tests.support.waiting import wait_until

_NAMES = {"claude": "Claude", "codex": "Codex"}
_RESPONSES = 3
_MANY = 10
_SETTLE_SECONDS = 2


@dataclass(frozen=True)
class Case:
    nodes: int
    # Empty for shell nodes.
    provider: str = ""
    is_chain: bool = True
    is_fresh: bool = False
    in_worktree: bool = False
    hangs: bool = False

    @property
    def workflow(self) -> str:
        node: dict[str, object] = {"bash": "true"}
        if self.provider:
            script = {"hang": 1} if self.hangs else {"tools": _RESPONSES - 1}
            node = {"prompt": directive(**script)}
            node |= {"provider": self.provider, "model": MODELS[self.provider]}
            node |= {"context": "fresh"} if self.is_fresh else {}
        nodes = [
            {"id": f"n{n}", "depends_on": [f"n{n - 1}"] if n and self.is_chain else [], **node}
            for n in range(self.nodes)
        ]
        return json.dumps({"name": "case", "description": "A benchmark.", "nodes": nodes})


CASES = {
    title: case
    for provider, name in _NAMES.items()
    for title, case in {
        f"10 {name} nodes in a chain": Case(_MANY, provider),
        f"10 {name} nodes in a chain, `context: fresh`": Case(_MANY, provider, is_fresh=True),
        f"10 {name} nodes side by side": Case(_MANY, provider, is_chain=False),
    }.items()
} | {
    "200 shell nodes in a chain": Case(200),
    "200 shell nodes side by side": Case(200, is_chain=False),
    "One shell node": Case(1),
    f"10 Claude nodes in a chain, in a new worktree of {FILES:,} files": Case(
        _MANY, "claude", in_worktree=True
    ),
}


class Runtally:
    name = "runtally"

    def __init__(self, cli: Cli) -> None:
        self.cli = cli

    def command(self, case: Case) -> list[str]:
        self.cli.write(".runtally/workflows/case.yaml", case.workflow)
        return [*RUNTALLY, "run", "case", "--json", *["--no-worktree"] * (not case.in_worktree)]

    def counted(self, printed: str) -> tuple[int, int]:
        usage = json.loads(printed)["usage"]
        assert usage["complete"], usage
        return usage["input_tokens"], usage["output_tokens"]


class Archon:
    name = "Archon"

    def __init__(self, cli: Cli, checkout: Path) -> None:
        self.cli = cli
        self._workflow = ["bun", str(checkout.resolve() / "packages/cli/src/cli.ts"), "workflow"]

    def command(self, case: Case) -> list[str]:
        self.cli.write(".archon/workflows/case.yaml", case.workflow)
        return [*self._workflow, "run", "case", *["--no-worktree"] * (not case.in_worktree)]

    def counted(self, _printed: str) -> tuple[int, int]:
        (run,) = self._ask("runs", "--limit=1")["runs"]
        totals = self._ask("get", run["id"])["metadata"]
        return totals.get("total_tokens_in", 0), totals.get("total_tokens_out", 0)

    def _ask(self, *arguments: str) -> dict:
        return self.cli.spawn(*arguments, "--json", program=self._workflow).finish().json


Tool = Runtally | Archon


def compare(rounds: int, archon: Path | None) -> None:
    rows = []
    with ModelServer() as models:
        for in_worktree in (False, True):
            with _tools(models, archon, is_large=in_worktree) as tools:
                for title, case in CASES.items():
                    if case.in_worktree == in_worktree:
                        rows.append([title, *time_case(case, tools, models, rounds)])
        heading = [f"{tool.name}, {what}" for tool in tools for what in ("seconds", "CPU seconds")]
        print_table(["Whole command", *heading, *["Faster by"] * bool(archon)], rows)
        with _tools(models, archon, is_large=False) as tools:
            rows = [[_NAMES[a], *(_memory(a, tool, models) for tool in tools)] for a in AGENTS]
        print_table(["MB for each further agent in flight", *(tool.name for tool in tools)], rows)


def time_case(case: Case, tools: list[Tool], models: ModelServer, rounds: int) -> list[str]:
    cpu_seconds: dict[str, list[float]] = defaultdict(list)

    def seconds(tool: Tool) -> float:
        command, cli = tool.command(case), tool.cli
        _clear_bill(models)
        cpu, began = _cpu_of_children(), time.perf_counter()
        ran = subprocess.run(command, cwd=cli.project, env=cli.env, capture_output=True, text=True)
        took = time.perf_counter() - began
        cpu_seconds[tool.name].append(_cpu_of_children() - cpu)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        if case.provider:
            answers = [each for each in models.requests() if each["step"] == _RESPONSES]
            assert len(answers) == case.nodes, ran.stdout
            if (counted := tool.counted(ran.stdout)) != (billed := models.billed()):
                # Archon also asks a model for a title, and does not count that.
                assert isinstance(tool, Archon), (counted, billed)
                print(f"Archon counted {counted}, and the bill has {billed}", file=sys.stderr)
        return took

    for tool in tools:
        seconds(tool)
    cpu_seconds.clear()
    samples = interleaved({tool.name: partial(seconds, tool) for tool in tools}, rounds)
    cells = [median_and_spread(each[name]) for name in samples for each in (samples, cpu_seconds)]
    ours, *peers = map(statistics.median, samples.values())
    return cells + [f"{theirs / ours:.2f}x" for theirs in peers]


@contextmanager
def _tools(models: ModelServer, archon: Path | None, is_large: bool) -> Iterator[list[Tool]]:
    with tempfile.TemporaryDirectory() as name:
        env = scrubbed_environment(Path(name), models.url) | {
            "CLAUDE_BIN_PATH": claude_program(),
            "ARCHON_TELEMETRY_DISABLED": "1",
            # Archon runs Claude Code with no permission checks, which as root needs this.
            "IS_SANDBOX": "1",
        }
        # Archon takes such variables out of the environment, and Claude Code would do more work.
        own = {key: value for key, value in env.items() if key.startswith("CLAUDE_CODE_")}
        (settings := Path(env["HOME"], ".claude/settings.json")).parent.mkdir()
        settings.write_text(json.dumps({"env": own}))
        # Archon always runs Codex without its sandbox.
        config = Path(env["HOME"], ".codex/config.toml")
        config.write_text(f'sandbox_mode = "danger-full-access"\n{config.read_text()}')
        with Cli(Path(name), env) as cli:
            fill_checkout(cli, FILES if is_large else 1)
            cli.git("clone", "--bare", ".", "../origin.git")
            cli.git("remote", "add", "origin", Path(name, "origin.git"))
            cli.git("fetch", "origin")
            yield [Runtally(cli), *([Archon(cli, archon)] if archon else [])]


def _clear_bill(models: ModelServer) -> None:
    urlopen(f"{models.url}/reset", data=b"").close()


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _memory(provider: str, tool: Tool, models: ModelServer) -> str:
    """Of the whole process tree. A page that processes share counts once."""

    def megabytes(agents: int) -> float:
        _clear_bill(models)
        case = Case(agents, provider, is_chain=False, hangs=True)
        process = tool.cli.spawn(program=tool.command(case))
        wait_until(lambda: len(models.in_state("hanging")) >= agents, what="the agents")
        # Until what they started on the way has exited.
        time.sleep(_SETTLE_SECONDS)
        top, total = psutil.Process(process.popen.pid), 0
        tree = [top, *top.children(recursive=True)]
        for each in tree:
            with suppress(psutil.NoSuchProcess):
                total += each.memory_full_info().pss
        top.terminate()
        process.finish(None)
        send_signals(tree, signal.SIGKILL)
        return total / 1e6

    return rounded((megabytes(_MANY) - megabytes(1)) / (_MANY - 1))
