"""Ctrl-S, Ctrl-Z and a low `ulimit -n` change nothing about what a run does."""

import os
import pty
import shlex
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import psutil
import pytest

from tests.support.cli import RUNTALLY
from tests.support.process_trees import alive
from tests.support.runs import bash, spend, states, tally, times, write_workflow
from tests.support.waiting import wait_until

CTRL_Q, CTRL_S, CTRL_Z = "\x11", "\x13", "\x1a"
WAIT = "until [ -e go ]; do sleep 0.05; done"


class Shell:
    """An interactive bash with job control, on a pseudo-terminal."""

    def __init__(self, cli):
        self._end, theirs = pty.openpty()
        self.shown = b""
        login = "import os; os.login_tty(0); os.execlp('bash', 'bash', '--norc', '--noediting')"
        env = cli.env | {"TERM": "xterm", "NO_COLOR": ""}
        self.process = subprocess.Popen(
            [sys.executable, "-c", login], stdin=theirs, cwd=cli.project, env=env
        )
        os.close(theirs)
        threading.Thread(target=self._read, daemon=True).start()

    def press(self, keys):
        os.write(self._end, keys.encode())

    def run(self, *arguments):
        self.press(f"{shlex.join([*RUNTALLY, *arguments])}\n")

    def wait_for(self, text):
        wait_until(lambda: text.encode() in self.shown, what=repr(text))

    def close(self):
        for process in psutil.Process(self.process.pid).children():
            process.kill()
        self.process.kill()
        self.process.wait()

    def _read(self):
        with open(self._end, "rb", buffering=0) as stream, suppress(OSError):
            while part := stream.read(4096):
                self.shown += part


@pytest.fixture
def shell(cli):
    with closing(Shell(cli)) as shell:
        yield shell


def process_in(pid_file):
    return psutil.Process(int(wait_until(lambda: pid_file.exists() and pid_file.read_text())))


def is_stopped(process):
    return process.status() == psutil.STATUS_STOPPED


def test_the_budget_holds_while_the_terminal_is_stopped(cli, shell):
    # The stray line makes a warning, and the function prints more than any buffer holds.
    cli.write("noise.py", "async def make():\n    for _ in range(200): print('x' * 50_000)\n")
    stray = 'echo stray >> "$RUNTALLY_USAGE_FILE"'
    spending = f"for _ in $(seq 200); do {spend(1000, 0)}; {tally('a')}; sleep 0.1; done"
    write_workflow(
        cli,
        "w",
        bash("held", WAIT),
        {"id": "noise", "call": "noise:make", "depends_on": ["held"]},
        bash("a", "echo $$ > pid", stray, spending, depends_on=["noise"]),
    )
    shell.run("run", "w", "--max-tokens", "5000")
    shell.wait_for("held")
    shell.press(CTRL_S)
    cli.write("go", "")
    script = process_in(cli.project / "pid")
    wait_until(lambda: not script.is_running())
    assert 5 <= times(cli, "a") < 100
    assert b"budget" not in shell.shown
    shell.press(CTRL_Q)
    shell.wait_for("bytes dropped while stderr was blocked")
    shell.wait_for("budget")


def test_ctrl_z_suspends_the_nodes_and_their_time_limits(cli, shell):
    busy = f"until [ -e go ]; do {spend(1, 0)}; sleep 0.02; done"
    detached = f"set -m; ( {WAIT} ) & echo $! > child; set +m"
    write_workflow(cli, "w", bash("a", detached, "echo $$ > pid", busy, "wait", timeout=3000))
    shell.run("run", "w")
    processes = [process_in(cli.project / name) for name in ("pid", "child")]
    command = processes[0].parent()
    shell.press(CTRL_Z)
    wait_until(lambda: is_stopped(command))
    # A shell that has just forked waits for its stopped child, and shows as asleep.
    assert all(any(map(is_stopped, [each, *each.children()])) for each in processes)
    for name in ("executor.db", "accounting.db"):
        with closing(sqlite3.connect(cli.home / name, timeout=0)) as database:
            database.execute("BEGIN IMMEDIATE")
    cli.write("go", "")
    time.sleep(3)
    assert all(each.is_running() for each in processes)
    shell.press("fg; echo status=$?\n")
    shell.wait_for("status=0")


def test_ctrl_z_among_many_writes_never_leaves_the_database_locked(cli, shell):
    cli.write(
        "steps.py",
        "import os\n"
        "async def step(context):\n"
        "    for _ in range(50): context.report_usage(input_tokens=1, output_tokens=1)\n"
        "    with open('steps', 'a') as file: print(os.getpid(), file=file)\n"
        "    return 'DONE' if os.path.exists('go') else 'more'\n",
    )
    body = {"nodes": [{"id": "a", "call": "steps:step"}], "until": "DONE", "max_iterations": 10**6}
    write_workflow(cli, "w", {"id": "loop", "loop_group": body})
    shell.run("run", "w", "--quiet")
    steps = cli.project / "steps"
    pid, *_ = wait_until(lambda: steps.exists() and steps.read_text().split())
    command = psutil.Process(int(pid))
    for _ in range(10):
        shell.press(CTRL_Z)
        wait_until(lambda: is_stopped(command))
        for name in ("executor.db", "accounting.db"):
            with closing(sqlite3.connect(cli.home / name, timeout=0)) as database:
                database.execute("BEGIN IMMEDIATE")
        size = steps.stat().st_size
        shell.press("fg; echo status=$?\n")
        wait_until(lambda before=size: steps.stat().st_size > before + 100)
    cli.write("go", "")
    shell.wait_for("status=0")


def test_a_script_that_finished_in_time_is_not_timed_out(cli):
    # The first ends while the command is frozen. The second leaves its stdout open.
    module = "from executor_service.processes import running"
    cli.write("linger.py", f"{module}\ndef lengthen(): running._LINGER_SECONDS = 3\n")
    write_workflow(
        cli,
        "w",
        bash("a", "echo $PPID > pid", WAIT, timeout=2000),
        {"id": "linger", "call": "linger:lengthen"},
        bash("b", "sleep 3 &", depends_on=["a", "linger"], timeout=2000),
    )
    run = cli.spawn("run", "w", "--json")
    process_in(cli.project / "pid")
    run.send(signal.SIGSTOP)
    cli.write("go", "")
    time.sleep(2.1)
    run.send(signal.SIGCONT)
    assert set(states(run.finish().json).values()) == {"completed"}


def start_many_shell_nodes(cli, limit, count, at_once):
    """They wait until the pipe `gate` is opened."""
    os.mkfifo(cli.project / "gate")
    nodes = [bash(f"n{number}", "echo out", tally("n"), ": < gate") for number in range(count)]
    write_workflow(cli, "w", *nodes)
    limited = ["sh", "-c", f'ulimit -n {limit}; exec "$@"', "sh", *RUNTALLY]
    run = cli.spawn("run", "w", "--max-parallel", count, "--json", program=limited)
    wait_until(lambda: times(cli, "n") >= at_once)
    return run


@pytest.mark.parametrize(("limit", "count", "at_once"), [(1024, 400, 400), (160, 100, 30)])
def test_many_shell_nodes_complete_under_a_low_descriptor_limit(cli, limit, count, at_once):
    run = start_many_shell_nodes(cli, limit, count, at_once)
    with (cli.project / "gate").open("r+b", buffering=0):
        assert set(states(run.finish().json).values()) == {"completed"}


def test_sigterm_ends_more_shell_nodes_than_the_descriptor_limit_has_room_for(cli):
    run = start_many_shell_nodes(cli, 160, 200, 30)
    processes = psutil.Process(run.popen.pid).children()
    run.send(signal.SIGTERM)
    assert run.finish(None).json["status"] == "paused"
    wait_until(lambda: not alive(processes))
