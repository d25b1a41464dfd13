import asyncio
import os

import pytest

from executor_service.graph.model import ProjectSettings
from executor_service.graph.outcomes import Completed, Failed
from service_kit.errors import RuntallyError
from tests.support.awkward_text import FIVE_MEGABYTES
from tests.support.process_trees import AWKWARD_TREE, AWKWARD_TREE_SIZE, alive, members
from tests.support.steps import RecordingAttempt, load_node, run_node
from tests.support.waiting import eventually


@pytest.fixture(params=["pidfd", "polling"])
def either_wait(request, monkeypatch):
    """Also as on macOS, which has no pidfd."""
    if request.param == "polling":
        monkeypatch.delattr(os, "pidfd_open", raising=False)


@pytest.mark.usefixtures("either_wait")
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (r"printf ' a\r\n\n\n'; echo noise >&2", Completed(" a\r\n\n")),
        ("false; cat; echo stdin is closed", Completed("stdin is closed")),
        (r"printf '\377\0\303'", Completed("\ufffd\0\ufffd")),
        ("exec > >(cat); echo through a child", Completed("through a child")),
        ("-x 2>/dev/null", Failed("exit status 127")),
        ("echo out; echo odd >&2; exit 3", Failed("exit status 3: odd")),
        ("printf %5000s x | tr ' ' y >&2; exit 1", Failed(f"exit status 1: {'y' * 1999}x")),
    ],
)
async def test_outcomes(script, expected, tmp_path):
    assert await run_node({"bash": script}, tmp_path) == expected


async def test_a_signal_is_named(tmp_path):
    assert "signal 9" in (await run_node({"bash": "kill -9 $$"}, tmp_path)).error


def test_the_time_limit_is_two_minutes_unless_given():
    assert load_node({"bash": "true"}).timeout_ms == 120_000
    assert load_node({"bash": "true", "timeout": 5}).timeout_ms == 5


async def test_both_streams_reach_the_transcript(tmp_path):
    attempt = RecordingAttempt()
    await run_node({"bash": "echo out; echo err >&2"}, tmp_path, attempt=attempt)
    assert attempt.sent
    assert sorted(attempt.transcript.split()) == sorted(attempt.activities) == ["err", "out"]


async def test_nothing_is_sent_if_a_reference_fails(tmp_path):
    attempt = RecordingAttempt()
    with pytest.raises(RuntallyError, match=r"\$a.output holds a NUL"):
        await run_node({"bash": "echo $a.output"}, tmp_path, {"a": "x\0y"}, attempt)
    assert not attempt.sent


async def test_the_environment(tmp_path, monkeypatch):
    for name in ("INHERITED", "RUNTALLY_TOKEN", "RUNTALLY_DB", "INPUTS_OUTER"):
        monkeypatch.setenv(name, "outer")
    expected = {
        "INHERITED": "outer",
        "RUNTALLY_TOKEN": "unset",
        "RUNTALLY_DB": "unset",
        "INPUTS_OUTER": "unset",
        "CONFIGURED": "yes",
        "USER_MESSAGE": "hello",
        "INPUTS_MY_LIST": "[1,true]",
        "RUNTALLY_USAGE_FILE": "/dev/null",
        "LOG_DIR": str(tmp_path),
        "LOOP_USER_INPUT": "",
    }
    outcome = await run_node(
        {"bash": "\n".join(f'echo "{name}=${{{name}-unset}}"' for name in expected)},
        tmp_path,
        message="hello",
        inputs={"my-list": [1.0, True]},
        settings=ProjectSettings(env={"CONFIGURED": "yes"}),
    )
    assert dict(line.split("=") for line in outcome.output.splitlines()) == expected


async def test_a_huge_script_message_and_inputs_all_arrive(tmp_path):
    inputs = {f"n{index}": f"{index}" * 50_000 for index in range(10, 50)}
    printed = " ".join(f'"$INPUTS_{name.upper()}"' for name in inputs)
    script = f'{"# padding" * 50_000}\nprintf %s "$ARGUMENTS" {printed}; env true && echo $LINENO'
    outcome = await run_node({"bash": script}, tmp_path, message=FIVE_MEGABYTES, inputs=inputs)
    assert outcome == Completed(FIVE_MEGABYTES + "".join(inputs.values()) + "2")


@pytest.mark.usefixtures("either_wait")
async def test_a_background_child_holds_nothing_up_and_can_go_on_printing(tmp_path):
    child = "until [ -e go ]; do sleep 0.02; done; head -c 1000000 /dev/zero && touch done"
    assert await run_node({"bash": f"({child}) & echo up"}, tmp_path) == Completed("up")
    (tmp_path / "go").touch()
    await eventually((tmp_path / "done").exists)


@pytest.mark.usefixtures("either_wait")
async def test_endless_output_is_stopped_at_the_limit(tmp_path):
    attempt = RecordingAttempt()
    with pytest.raises(RuntallyError, match="limit of 64 MiB"):
        await run_node({"bash": "echo $$ > pids; trap '' PIPE; yes"}, tmp_path, attempt=attempt)
    assert attempt.short
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pids").read_text()), 0)


async def test_cancelling_ends_the_tree_first(tmp_path):
    node = asyncio.create_task(run_node({"bash": AWKWARD_TREE}, tmp_path))
    tree = await eventually(lambda: members(tmp_path, AWKWARD_TREE_SIZE))
    node.cancel()
    with pytest.raises(asyncio.CancelledError):
        await node
    assert alive(tree) == []


async def test_a_missing_directory_is_named(tmp_path):
    with pytest.raises(RuntallyError, match=r"cannot start bash.*gone"):
        await run_node({"bash": "true"}, tmp_path / "gone")
