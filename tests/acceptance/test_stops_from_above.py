"""What was stopped along with its run or its parent has not failed, so no join passes over it."""

import signal

import pytest

from tests.support.runs import bash, once, spend, states, tally, times, write_workflow

WORK = bash("work", tally("work"), once("work", f"{spend(500, 0)}; sleep 100"), "echo done")
CHILD = {"id": "work", "workflow": "child"}
FAN_OUT = CHILD | {"fan_out": {"items": '["one"]', "join": "all_done"}}


def crash_at_the_end(cli, *arguments, point="executor.end.before_commit"):
    cli.spawn("run", *arguments, env={"RUNTALLY_CRASH_AT": point}).finish(-signal.SIGKILL)
    assert cli.json("show", "last")["status"] == "paused"


@pytest.mark.parametrize(
    ("node", "point"),
    [
        (WORK, "executor.end.before_commit"),
        (CHILD, "executor.end.before_commit:2"),
        (FAN_OUT, "executor.end.after_commit"),
    ],
)
def test_work_that_the_runs_budget_stopped_is_done_after_a_crash(cli, node, point):
    report = bash("report", "echo $work.output", depends_on=["work"], trigger_rule="all_done")
    write_workflow(cli, "child", WORK)
    write_workflow(cli, "w", node, report)
    crash_at_the_end(cli, "w", "--max-tokens", 100, point=point)
    assert times(cli, "work") == 1

    done = cli.json("resume", "last", "--max-tokens", 1000)
    assert times(cli, "work") == 2
    assert "done" in cli("output", done["run_id"], "report").stdout


def test_a_call_that_the_parents_budget_refused_fails_the_fan_out_after_a_crash(cli, model_server):
    ask = {"id": "ask", "prompt": "Hello", "provider": "anthropic", "model": "has-no-price"}
    write_workflow(cli, "child", ask)
    write_workflow(cli, "w", FAN_OUT)
    crash_at_the_end(cli, "w", "--max-cost", 1, point="executor.end.after_commit")
    assert "has-no-price" in cli.json("resume", "last", status=1)["error"]


def test_a_superseded_sub_run_goes_on_once_its_check_has_passed(cli):
    started = 'until [ -e "$HOME/work.once" ]; do sleep 0.02; done'
    gate = {"id": "gate", "approval": {"message": "Mended?"}}
    write_workflow(cli, "child", WORK)
    check = bash("check", started, once("check", "exit 1"))
    write_workflow(cli, "w", CHILD | {"superseded_by": ["check"]}, check, gate)
    cli("run", "w", status=3)
    assert states(cli.json("approve", "last"))["work"] == "completed"
    assert times(cli, "work") == 2
