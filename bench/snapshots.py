"""A snapshot of a large checkout, as is taken around each node, beside `git status`."""

import asyncio
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from bench.timings import interleaved, median_and_spread, print_table
from executor_service.workspaces.snapshots import SnapshotStore
from tests.support.cli import Cli
from tests.support.models import scrubbed_environment

FILES = 50_000
_CHANGED = 5


def fill_checkout(cli: Cli, count: int) -> list[Path]:
    files = [cli.write(f"src/{n // 100}/{n}.py", f"value = {n}\n") for n in range(count)]
    # Git reads a file again for as long as it is no older than the index.
    time.sleep(1)
    # Otherwise the commit starts a collection in the background.
    Path(cli.env["HOME"], ".gitconfig").write_text("[gc]\nauto = 0\n")
    cli.make_repository()
    return files


def compare(rounds: int) -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        Cli(Path(name), scrubbed_environment(Path(name), "")) as cli,
    ):
        files = fill_checkout(cli, FILES)
        store = SnapshotStore(Path(name, "run"), cli.project)

        def after_changes(action) -> float:
            for file in [*files[:: FILES // _CHANGED], cli.project / "new.py"]:
                file.write_text(f"value = {time.time()}\n")
            began = time.perf_counter()
            action()
            return time.perf_counter() - began

        actions = {
            "A snapshot": lambda: asyncio.run(store.take()),
            "`git status`": partial(subprocess.check_output, ["git", "status"], cwd=cli.project),
        }
        samples = interleaved({k: partial(after_changes, a) for k, a in actions.items()}, rounds)
    rows = [(title, median_and_spread(seconds)) for title, seconds in samples.items()]
    print_table([f"A checkout of {FILES:,} files, {_CHANGED} changed and one new", "Seconds"], rows)
