"""Answers, hidden results, stale sub-runs, sleep and restored backups, through real processes."""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from runtally.client import Client
from runtally_api.accounting.v1.accounting_pb2 import PruneOutputsRequest
from tests.support.runs import bash, figures, once, spend, states, tally, times, write_workflow

VERSION = bash("version", tally("version"), 'echo v$(wc -l < "$HOME/version.tally")')


def gate(name, message, *needs):
    return {"id": name, "approval": {"message": message}, "depends_on": needs}


def test_a_server_gives_an_answer_only_to_the_question_that_was_seen(cli):
    write_workflow(
        cli,
        "w",
        gate("staging", "Deploy to staging?"),
        gate("production", "Deploy to production?", "staging"),
        bash("deploy", tally("deploy"), depends_on=["production"]),
    )
    cli.serve()
    first = cli.json("run", "w", status=3)["gate"]["id"]
    second = cli.json("approve", "last", "looks good", status=3)["gate"]["id"]
    assert "does not name its question" in cli("approve", "last", status=2).stderr
    assert "another question" in cli("approve", "last", "--gate", first, status=2).stderr
    assert times(cli, "deploy") == 0

    answers = cli.json("approve", "last", "--gate", second)["answers"]
    assert [(each["gate"], each["comment"]) for each in answers] == [
        (first, "looks good"),
        (second, ""),
    ]
    assert all(each["by"] and each["at"] for each in answers)


def test_what_was_approved_is_what_runs_and_two_gates_ask_once_each(cli):
    write_workflow(
        cli,
        "w",
        VERSION | {"always_run": True},
        gate("one", "Deploy $version.output?", "version"),
        gate("two", "Really?", "one"),
        bash("deploy", "echo $version.output", depends_on=["two"]),
    )
    stale = cli.json("run", "w", status=3)["gate"]
    current = cli.json("resume", "last", status=3)["gate"]
    assert (stale["message"], current["message"]) == ("Deploy v1?", "Deploy v2?")
    cli("approve", "last", "--gate", stale["id"], status=2)
    cli("approve", "last", "--gate", current["id"], status=3)
    assert cli.json("approve", "last")["nodes"]["deploy"]["output"] == "v2"
    assert times(cli, "version") == 2


@pytest.mark.parametrize("asks", [{"approval": {"message": "Go?"}}, {"wait": {"attention": "Go?"}}])
def test_what_follows_a_gate_runs_again_only_once_something_new_is_approved(cli, asks):
    write_workflow(
        cli,
        "w",
        bash("build", 'cat "$HOME/version" | tee built', always_run=True),
        {"id": "gate", "depends_on": ["build"], **asks},
        bash("test", tally("test"), "cat built", depends_on=["gate"]),
        bash("ship", "false", depends_on=["test"]),
    )
    version = Path(cli.env["HOME"], "version")
    version.write_text("v1")
    cli("run", "w", status=3)
    cli("approve", "last", status=1)
    cli("resume", "last", status=1)
    assert times(cli, "test") == 1

    version.write_text("v2")
    cli("resume", "last", status=3)
    assert cli.json("approve", "last", status=1)["nodes"]["test"]["output"] == "v2"


def test_a_skip_does_not_hide_a_result_that_was_paid_for(cli):
    second_time = '[ "$(wc -l < "$HOME/check.tally")" != 2 ]'
    write_workflow(
        cli,
        "w",
        bash("check", tally("check"), second_time, always_run=True),
        bash("implement", tally("implement"), spend(40, 4), "echo code", depends_on=["check"]),
        bash("test", once("test", "exit 1"), "echo $implement.output", depends_on=["implement"]),
    )
    cli("run", "w", status=1)
    assert states(cli.json("resume", "last", status=1))["implement"] == "skipped"
    done = cli.json("resume", "last")
    assert done["nodes"]["implement"]["output"] == done["nodes"]["test"]["output"] == "code"
    assert times(cli, "implement") == 1
    assert figures(done["usage"]) == figures(done["completed_usage"]) == (40, 4, True)


def test_a_sub_run_ships_what_it_tested_and_an_edit_reruns_only_what_changed(cli):
    def write_child(ship):
        test = bash("test", tally("test"), "cat built")
        write_workflow(cli, "child", test, bash("ship", *ship, depends_on=["test"]))

    write_child([once("ship", "exit 1"), "echo tested $test.output shipped $(cat built)"])
    write_workflow(
        cli,
        "w",
        bash("build", f"{VERSION['bash']} | tee built", always_run=True),
        {"id": "release", "workflow": "child", "depends_on": ["build"]},
        bash("last", "false", depends_on=["release"]),
    )
    cli("run", "w", status=1)
    assert (
        cli.json("resume", "last", status=1)["nodes"]["release"]["output"] == "tested v2 shipped v2"
    )

    write_workflow(cli, "w", {"id": "release", "workflow": "child"}, bash("last", "false"))
    cli("run", "w", status=1)
    write_child(["echo edited $test.output"])
    reloaded = cli.json("resume", "last", "--reload", status=1)
    assert (reloaded["nodes"]["release"]["output"], times(cli, "test")) == ("edited v2", 3)


def test_after_a_sleep_an_executor_keeps_its_run_and_can_still_cancel_it(cli, wait_until):
    write_workflow(cli, "w", bash("a", 'echo $$ > "$HOME/pid"', tally("a"), "sleep 100"))
    cli.serve()
    cli("run", "w", "--detach")
    wait_until(lambda: times(cli, "a"))
    node = psutil.Process(int(Path(cli.env["HOME"], "pid").read_text()))
    with closing(sqlite3.connect(cli.home / "executor.db", timeout=30)) as database:
        with database:
            database.execute("UPDATE executor_leases SET expires_at = expires_at - 600")
        time.sleep(1.5)  # Three looks at the queue.
        assert database.execute("SELECT invocation FROM executor_runs").fetchall() == [(1,)]
    assert cli.json("cancel", "last")["status"] == "cancelled"
    assert not node.is_running() or node.status() == psutil.STATUS_ZOMBIE


def test_with_an_old_executor_database_no_invocation_number_is_used_again(cli, tmp_path):
    third_time = '[ "$(wc -l < "$HOME/a.tally")" = 3 ]'
    write_workflow(cli, "w", bash("a", tally("a"), spend(100, 10), third_time))
    cli("run", "w", status=1)
    shutil.copy(cli.home / "executor.db", tmp_path / "backup.db")
    cli("resume", "last", status=1)
    shutil.copy(tmp_path / "backup.db", cli.home / "executor.db")
    done = cli.json("resume", "last")
    assert figures(done["metadata"]["usage"]) == (300, 30, True)
    assert figures(cli.json("spend")["total"]) == (300, 30, True)


def test_a_resume_does_not_take_a_pruned_output_for_an_empty_one(cli):
    write_workflow(
        cli,
        "w",
        bash("plan", tally("plan"), "echo the plan"),
        bash("do", once("do", "exit 1"), "echo $plan.output", depends_on=["plan"]),
    )
    run_id = cli.json("run", "w", status=1)["run_id"]
    with Client(home=cli.home) as client:
        client.call(lambda it: it.accounting.PruneOutputs(PruneOutputsRequest(run_ids=[run_id])))
    assert "plan was pruned" in cli.json("resume", "last", status=3)["error"]
    assert cli.json("resume", "last", "--force")["nodes"]["do"]["output"] == "the plan"
    assert times(cli, "plan") == 2
