import asyncio
import os
import subprocess
import sys
import uuid

import pytest

from executor_service.processes.trees import end_processes, list_processes
from tests.support.process_trees import AWKWARD_TREE, AWKWARD_TREE_SIZE, SETSID, alive, members
from tests.support.waiting import eventually


def new_mark():
    return {"RUNTALLY_MARK_TEST": uuid.uuid4().hex}


@pytest.fixture
def start(tmp_path):
    started = []

    def start(script, mark, own_session=True):
        options = {"cwd": tmp_path, "env": os.environ | mark, "start_new_session": own_session}
        started.append(subprocess.Popen(["bash", "-c", script], **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


async def test_the_whole_tree_ends_and_nothing_else(start, tmp_path):
    mark = new_mark()
    start(AWKWARD_TREE, mark)
    # Like an agent program, it shares our session with processes that are not its own.
    agent = start("exec sleep 300", mark, own_session=False)
    bystanders = [start("exec sleep 300", other, own_session=False) for other in (new_mark(), {})]
    tree = await eventually(lambda: members(tmp_path, AWKWARD_TREE_SIZE))
    await end_processes(mark)
    assert alive(tree) == []
    assert agent.poll() is not None
    assert [each.poll() for each in bystanders] == [None, None]


async def test_term_comes_before_kill(start, tmp_path):
    mark = new_mark()
    start("trap ': > tidied; exit' TERM; sleep 300 & echo $$ >> pids; wait", mark)
    await eventually(lambda: members(tmp_path, 1))
    await end_processes(mark)
    assert (tmp_path / "tidied").exists()


async def test_a_tree_listed_earlier_ends_after_its_parent_has_gone(start, tmp_path):
    mark = new_mark()
    script = f"env -i {SETSID} -c 'echo $$ >> pids; exec /bin/sleep 300' & wait"
    parent = start(script, mark, own_session=False)
    tool = await eventually(lambda: members(tmp_path, 1))
    listed = await list_processes(mark)
    parent.kill()
    parent.wait()
    assert await list_processes(mark) == []
    await end_processes(mark, also=listed)
    assert alive(tool) == []


async def test_what_a_run_inside_the_attempt_started_ends_too(start, tmp_path):
    (tmp_path / "inner.py").write_text(
        "import os, subprocess\n"
        "from executor_service.processes.watchdog import Watchdog\n"
        "watchdog = Watchdog('inner', None, has_beats=False)\n"
        "env = os.environ | watchdog.mark('a')\n"
        "script = 'echo $$ >> pids; exec sleep 300'\n"
        "subprocess.Popen(script, shell=True, env=env, start_new_session=True)\n"
        "watchdog.close()\n"
    )
    mark = new_mark()
    assert start(f"'{sys.executable}' inner.py", mark).wait() == 0
    inner = await eventually(lambda: members(tmp_path, 1))
    await end_processes(mark)
    assert alive(inner) == []


async def test_a_hundred_stubborn_trees_end_together_even_if_the_caller_leaves(start, tmp_path):
    marks = [new_mark() for _ in range(100)]
    for mark in marks:
        start("trap '' TERM; sh -c 'echo $$ >> pids; exec sleep 300'; : > next-command", mark)
    processes = await eventually(lambda: members(tmp_path, len(marks)))
    abandoned, *stops = [asyncio.create_task(end_processes(mark)) for mark in marks]
    await asyncio.sleep(0)
    abandoned.cancel()
    await asyncio.gather(*stops)
    assert alive(processes) == []
    assert not (tmp_path / "next-command").exists()
