"""What an interruption adds to the bill of an agent's job, continued and restarted."""

import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.timings import print_table
from tests.support.calls import AGENTS
from tests.support.cli import Cli
from tests.support.interruptions import Job
from tests.support.models import ModelServer, scrubbed_environment

RESPONSES = 20
Interruption = Callable[[Job], Any]

KINDS: dict[str, Interruption] = {
    "A retry after the agent's program died": lambda job: job.retry(10),
    "A used-up quota": lambda job: job.quota(10),
    "A budget that is then raised": lambda job: job.raised_budget(10),
    "A timeout": lambda job: job.timeout(10),
    "Ctrl-C": lambda job: job.ctrl_c(10),
    "A closed terminal": lambda job: job.closed_terminal(10),
    "SIGTERM": lambda job: job.sigterm(10),
    "`kill -9`": lambda job: job.kill_9(10),
    "A takeover from a killed server": lambda job: job.takeover(10),
    "A server's graceful shutdown": lambda job: job.rollout(10),
    "Ctrl-C in responses 5, 10 and 15": lambda job: job.ctrl_c(5, 10, 15),
}
# It goes on at once, so nobody can ask for a restart.
_NEVER_RESTARTED = "A server's graceful shutdown"


def measured(interrupt: Interruption, provider: str, *, fresh: bool = False) -> tuple[int, int]:
    """The responses billed and the edits made. A wrong total or output is an error."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ModelServer() as models,
        Cli(Path(folder), scrubbed_environment(Path(folder), models.url)) as cli,
    ):
        job = Job(cli, models, provider, RESPONSES, fresh=fresh)
        run = interrupt(job)
        counted = run["usage"]["input_tokens"], run["usage"]["output_tokens"]
        assert run["nodes"]["job"]["output"] == job.whole_output, run
        assert counted == (models.billed() if run["usage"]["complete"] else models.reported())
        return job.billed, job.edits


def compare() -> None:
    whole = {name: measured(Job.uninterrupted, name)[0] for name in AGENTS}

    def cell(title: str, provider: str, fresh: bool) -> str:
        if fresh and title == _NEVER_RESTARTED:
            return ""
        billed, edits = measured(KINDS[title], provider, fresh=fresh)
        text = f"{billed / whole[provider]:.2f} ({billed}, {edits})"
        print(f"{title}, {provider}{', restarted' * fresh}: {text}", file=sys.stderr)
        return text

    columns = [(provider, fresh) for fresh in (False, True) for provider in AGENTS]
    # Nothing is timed, and most of a case is waiting.
    with ThreadPoolExecutor(len(columns)) as cases:
        rows = {
            title: [cases.submit(cell, title, *column) for column in columns] for title in KINDS
        }
    print_table(
        ["Interruption", *(f"`{name}`{', restarted' * fresh}" for name, fresh in columns)],
        [[title, *(case.result() for case in row)] for title, row in rows.items()],
    )
