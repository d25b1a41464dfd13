import io
import os
import pty
import subprocess
import threading
from contextlib import suppress

import pytest
from rich.cells import cell_len
from rich.console import Console

from runtally.cli.live_view import frame
from runtally.cli.progress import Progress
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import Totals
from runtally_api.executor.v1.executor_pb2 import RUN_STATUS_RUNNING, Run
from tests.support.cli import RUNTALLY
from tests.support.waiting import wait_until


def drawn(node_ids, *events, usage=None):
    progress = Progress(Run(workflow="w", status=RUN_STATUS_RUNNING), node_ids)
    progress.usage = usage
    for second, (node_id, payload) in enumerate(events, 1):
        progress.apply(Event(node_id=node_id, time={"seconds": second}, **payload))
    console = Console(file=io.StringIO(), width=80)
    console.print(frame(progress, 1000, 80, 24))
    return console.file.getvalue().splitlines()


STARTED, COMPLETED = {"node_started": {}}, {"node_completed": {}}


def test_300_nodes_fit_the_screen_with_what_runs_and_what_failed():
    ids = [f"node-{number}" for number in range(300)]
    events = [("node-3", {"node_failed": {"error": "it broke"}})]
    events += [(node_id, COMPLETED) for node_id in ids[4:200]] + [("node-200", STARTED)]
    lines = drawn(ids, *events)
    assert len(lines) < 24
    text = "\n".join(lines)
    assert all(part in text for part in ("it broke", "node-199", "node-200", "196 completed"))


def test_an_agents_words_stay_one_line_of_text():
    activity = "[bold]\x1b[2J\n" + "界" * 200
    lines = drawn(["a"], ("a", STARTED), ("a", {"usage_reported": {"activity": activity}}))
    assert len(lines) == 2
    assert "[bold]" in lines[1]
    assert "\x1b" not in lines[1]
    assert cell_len(lines[1]) < 80


def test_a_running_total_is_marked_as_a_lower_bound():
    usage = Totals(input_tokens=40, output_tokens=4, cost_usd="0.5", complete=False)
    assert drawn(["a"], usage=usage)[-1] == "≥40 in / ≥4 out, ≥$0.50 PARTIAL"


def test_a_resume_keeps_what_completed_and_forgets_what_failed():
    failed = {"node_failed": {"error": "it broke"}}
    lines = drawn(["a", "b"], ("a", COMPLETED), ("b", failed), ("", {"invocation_started": {}}))
    assert "restored" in lines[1]
    assert lines[2].split() == ["·", "b"]


class Terminal:
    """Runs a command on a pseudo-terminal, and collects what it shows."""

    def __init__(self, cli, *arguments, env):
        self._end, theirs = pty.openpty()
        self.shown = b""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen(
            [*RUNTALLY, *arguments], cwd=cli.project, env=env, **streams
        )
        os.close(theirs)
        threading.Thread(target=self._read, daemon=True).start()

    def wait_for(self, text):
        wait_until(lambda: text.encode() in self.shown, what=repr(text))

    def answer(self, question, text):
        self.wait_for(question)
        os.write(self._end, f"{text}\n".encode())

    def _read(self):
        with open(self._end, "rb", buffering=0) as stream, suppress(OSError):
            while part := stream.read(4096):
                self.shown += part


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_shows_progress_and_asks_at_a_gate(cli, no_color):
    cli.workflow(
        "w",
        """
        nodes:
          - {id: held, bash: 'until test -e go; do sleep 0.05; done'}
          - {id: ask, depends_on: [held], approval: {message: Ship it, capture_response: true}}
          - {id: last, depends_on: [ask], bash: 'echo "they said $ask.output"'}
        """,
    )
    terminal = Terminal(cli, "run", "w", env=cli.env | {"TERM": "xterm", "NO_COLOR": no_color})
    try:
        terminal.wait_for("held: running" if no_color else "·")
        cli.write("go", "")
        terminal.answer("Decision", "maybe")
        terminal.answer("none of them", "A")
        terminal.answer("Comment", "fine")
        terminal.wait_for("they said fine")
        assert terminal.process.wait(60) == 0
        assert (b"\x1b" in terminal.shown) != bool(no_color)
    finally:
        terminal.process.kill()


def test_a_node_that_waits_to_be_retried_says_so():
    failed = {"node_failed": {"error": "overloaded"}}
    waits = {"usage_reported": {"activity": "retrying in 30 s"}}
    lines = drawn(["a"], ("a", STARTED), ("a", failed), ("a", waits))
    assert "↻" in lines[1] and "retrying in 30 s (overloaded)" in lines[1]


def test_waits_and_the_way_a_call_began_stay_in_view():
    lines = drawn(
        ["a", "b", "c"],
        ("a", STARTED),
        ("a", {"usage_reported": {"activity": "continuing its session"}}),
        ("a", {"usage_reported": {"activity": "Edit x.py"}}),
        ("b", {"node_started": {"kind": "wait"}}),
        ("c", {"node_failed": {"error": "used up", "resume_state": '{"retry_at":5.0}'}}),
    )
    assert lines[1].endswith("continuing its session; Edit x.py")
    assert lines[2].endswith("waiting") and lines[3].endswith("waiting: used up")
