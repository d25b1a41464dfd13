"""Whole `runtally` processes, beside the floors that no Python program could go below."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from bench.projects import environment, write_chain
from bench.timings import interleaved, median_and_spread, print_table
from tests.support.cli import RUNTALLY

SPAWNS = "import subprocess\nfor _ in range(200): subprocess.run(['bash', '-c', 'true'])"


def compare(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        one = write_chain(project, "one", ['bash: "true"'])
        chain = write_chain(project, "chain", ['bash: "true"'] * 200)
        commands = {
            "`runtally run`, one `bash` node": [*RUNTALLY, "run", str(one)],
            "Floor: importing grpc and SQLAlchemy": [
                sys.executable,
                "-c",
                "import grpc, sqlalchemy",
            ],
            "`runtally run`, a chain of 200 `bash` nodes": [*RUNTALLY, "run", str(chain)],
            "Floor: 200 bare spawns": [sys.executable, "-c", SPAWNS],
            "`runtally --help`": [*RUNTALLY, "--help"],
        }
        measures = {
            title: partial(_seconds, command, project) for title, command in commands.items()
        }
        for warm_up in measures.values():
            warm_up()
        seconds = interleaved(measures, rounds)
    rows = [[title, median_and_spread(samples)] for title, samples in seconds.items()]
    print_table(["Whole process", "Seconds"], rows)


def _seconds(command: list[str], project: Path) -> float:
    env = environment(project)
    began = time.perf_counter()
    subprocess.run(command, cwd=project, env=env, check=True, capture_output=True)
    return time.perf_counter() - began
