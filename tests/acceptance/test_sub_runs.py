"""A parent's total is the sum over its tree of runs, however often any of them is resumed."""

import signal

from tests.support.runs import bash, figures, once, spend, stops, tally, times, write_workflow


def child_of(cli):
    (child,) = [run for run in cli.json("runs", "--all") if run["workflow"] == "child"]
    return cli.json("show", child["run_id"])


def parent_of(cli, *child_nodes):
    write_workflow(cli, "child", *child_nodes)
    sub = {"id": "sub", "workflow": "child", "depends_on": ["own"]}
    last = bash("last", 'test ! -e "$HOME/block"', "echo $sub.output", depends_on=["sub"])
    write_workflow(cli, "parent", bash("own", spend(10, 2)), sub, last)


def test_a_resumed_child_counts_once(cli):
    parent_of(cli, bash("work", once("work", f"{spend(40, 4)}; exit 1"), spend(60, 6), "echo hi"))
    assert figures(cli.json("run", "parent", status=1)["usage"]) == (50, 6, True)
    done = cli.json("resume", "last")
    assert figures(done["metadata"]["usage"]) == (110, 12, True)
    assert done["nodes"]["last"]["output"] == "hi"
    assert figures(child_of(cli)["metadata"]["usage"]) == (100, 10, True)
    assert figures(cli.json("spend")["total"]) == (110, 12, True)


def test_a_fan_out_resumes_only_the_children_that_failed(cli):
    bad = once("bad", f"{spend(50, 5)}; exit 1")
    work = f'if [ "$ARGUMENTS" = bad ]; then {bad}; else {tally("good")}; {spend(100, 10)}; fi'
    write_workflow(cli, "child", bash("work", work, 'echo "$ARGUMENTS"'), mutates_checkout=False)
    fan_out = {"items": "$own.output", "join": "all_success"}
    write_workflow(
        cli,
        "parent",
        bash("own", spend(10, 2), """echo '["good", "bad"]'"""),
        {"id": "each", "workflow": "child", "depends_on": ["own"], "fan_out": fan_out},
    )
    failed = cli.json("run", "parent", status=1)
    assert figures(failed["usage"]) == figures(cli.json("spend")["total"]) == (160, 17, True)
    done = cli.json("resume", "last")
    assert done["nodes"]["each"]["output"] == '["good","bad"]'
    assert figures(done["usage"]) == (160, 17, True) and times(cli, "good") == 1


def test_cancelling_a_parent_stops_its_children_and_keeps_their_usage(cli, wait_until):
    parent_of(cli, bash("work", spend(40, 4), tally("work"), "sleep 100"))
    run = cli.spawn("run", "parent", "--json")
    wait_until(lambda: times(cli, "work"))
    cli("cancel", "last", status=None)
    assert figures(run.finish(1).json["metadata"]["usage"]) == (50, 6, False)
    child = child_of(cli)
    assert child["status"] == "cancelled" and stops(child) == [("work", "uncertain", "cancelled")]


def _gated_child(cli):
    gate = {"id": "gate", "approval": {"message": "Ship?"}, "depends_on": ["plan"]}
    plan = bash("plan", tally("plan"), spend(40, 4))
    parent_of(cli, plan, gate, bash("ship", spend(60, 6), depends_on=["gate"]))
    paused = cli.json("run", "parent", status=3)
    assert figures(paused["metadata"]["usage"]) == (50, 6, True)


def test_a_gate_in_a_child_pauses_the_parent(cli):
    _gated_child(cli)
    assert figures(cli.json("approve", "last")["metadata"]["usage"]) == (110, 12, True)
    assert times(cli, "plan") == 1


def test_cancelling_a_paused_parent_cancels_its_paused_child(cli):
    _gated_child(cli)
    cli("cancel", "last", status=None)
    assert child_of(cli)["status"] == "cancelled"
    assert figures(cli.json("show", "last")["metadata"]["usage"]) == (50, 6, True)


def test_a_crash_in_a_child_pauses_the_whole_tree(cli):
    crash = once("work", f"{spend(40, 4)}; kill -9 $PPID; sleep 100")
    parent_of(cli, bash("work", crash, spend(60, 6)))
    cli.spawn("run", "parent").finish(-signal.SIGKILL)
    paused = cli.json("show", "last")
    assert (paused["status"], child_of(cli)["status"]) == ("paused", "paused")
    assert "work" in paused["error"]
    assert figures(cli.json("resume", "last")["usage"]) == (110, 12, False)


def test_reload_mends_a_child_without_paying_for_it_again(cli):
    plan = bash("plan", tally("plan"))
    parent_of(cli, plan, bash("ship", "ecoh hi", depends_on=["plan"]))
    cli("run", "parent", status=1)
    parent_of(cli, plan, bash("ship", "echo hi", depends_on=["plan"]))
    assert cli.json("resume", "last", "--reload")["nodes"]["last"]["output"] == "hi"
    assert times(cli, "plan") == 1
