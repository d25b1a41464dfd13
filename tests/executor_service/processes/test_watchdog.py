import fcntl
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from executor_service.processes.watchdog import Watchdog
from tests.support.process_trees import AWKWARD_TREE, AWKWARD_TREE_SIZE, alive, members
from tests.support.waiting import wait_until

# Runs each line of stdin as a bash node, and exits in order at the end of it.
EXECUTOR = """
import asyncio, fcntl, json, os, sys
from pathlib import Path
from executor_service.processes.commands import bash_command
from executor_service.processes.running import run_command
from executor_service.processes.watchdog import Watchdog
from tests.support.steps import RecordingAttempt

async def main():
    held = open("alive", "w")
    fcntl.flock(held, fcntl.LOCK_EX)
    seconds = json.loads(sys.argv[1])
    watchdog = Watchdog("test", held.fileno(), has_beats=bool(seconds))
    async def beat():
        while True:
            watchdog.beat(seconds or float("inf"))
            await asyncio.sleep(0.02)
    tasks = [asyncio.create_task(beat())]
    while line := await asyncio.to_thread(sys.stdin.readline):
        if line == "fork\\n":
            if not os.fork():
                held.close()
                os.read(0, 1)
                os._exit(0)
            Path("forked").touch()
            continue
        attempt = RecordingAttempt(watchdog.mark(str(len(tasks))))
        command = bash_command(json.loads(line), {}, Path.cwd())
        tasks.append(asyncio.create_task(run_command(command, attempt)))
    watchdog.close()
    os._exit(0)

asyncio.run(main())
"""
SLEEPER = "echo $$ >> pids; exec sleep 300"


class Executor(subprocess.Popen):
    def __init__(self, directory, silence_seconds):
        super().__init__(
            [sys.executable, "-c", EXECUTOR, json.dumps(silence_seconds)],
            stdin=subprocess.PIPE,
            bufsize=0,
            cwd=directory,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])},
            start_new_session=True,
        )
        self.directory = directory
        self.started = []

    def run(self, script, processes=1):
        (self.directory / "pids").unlink(missing_ok=True)
        self.stdin.write(json.dumps(script).encode() + b"\n")
        tree = wait_until(lambda: members(self.directory, processes))
        self.started += tree
        return tree

    def looks_alive(self):
        with open(self.directory / "alive") as file, suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        return True


@pytest.fixture
def executor(request, tmp_path):
    with Executor(tmp_path, getattr(request, "param", None)) as executor:
        yield executor
        executor.kill()
    for process in alive(executor.started):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize("executor", [None, 600], indirect=True)
def test_killing_the_executors_group_ends_its_trees_before_the_lock_is_let_go(executor):
    # Only its session finds this one, and that is registered by the time the next node starts.
    executor.run("exec env -i /bin/sh -c 'echo $$ >> pids; exec /bin/sleep 300'")
    executor.run(AWKWARD_TREE, AWKWARD_TREE_SIZE)
    assert executor.looks_alive()
    os.killpg(executor.pid, signal.SIGKILL)
    wait_until(lambda: not executor.looks_alive())
    assert alive(executor.started) == []


def test_a_forked_copy_of_the_executor_does_not_hide_its_death(executor):
    tree = executor.run(SLEEPER)
    executor.stdin.write(b"fork\n")
    wait_until((executor.directory / "forked").exists)
    executor.kill()
    wait_until(lambda: not alive(tree))


@pytest.mark.parametrize("executor", [None, 600], indirect=True)
def test_an_orderly_exit_ends_nothing(executor):
    tree = executor.run(SLEEPER)
    executor.stdin.close()
    wait_until(lambda: not executor.looks_alive())
    assert alive(tree) == tree


@pytest.mark.parametrize("executor", [2], indirect=True)
def test_a_frozen_executor_loses_its_processes_and_is_still_watched_when_it_wakes(executor):
    first = executor.run(SLEEPER)
    executor.send_signal(signal.SIGSTOP)
    wait_until(lambda: not alive(first))
    executor.send_signal(signal.SIGCONT)
    second = executor.run(SLEEPER)
    assert alive(second) == second
    executor.kill()
    wait_until(lambda: not alive(second))


def test_it_starts_with_the_first_mark_and_again_if_it_was_killed():
    def is_watcher(process):
        with suppress(psutil.NoSuchProcess):
            return "runtally-watchdog lazy" in process.cmdline()
        return False

    def watchers():
        return list(filter(is_watcher, psutil.Process().children()))

    watchdog = Watchdog("lazy", None, has_beats=False)
    watchdog.beat(float("inf"))
    assert watchers() == []
    mark = watchdog.mark("a")
    (first,) = wait_until(watchers)
    first.kill()
    wait_until(lambda: not alive([first]))
    assert watchdog.mark("a") == mark != watchdog.mark("b")
    assert len(wait_until(watchers)) == 1
    watchdog.close()
    wait_until(lambda: not watchers())
