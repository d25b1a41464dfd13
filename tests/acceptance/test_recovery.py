"""Embedded runs that are stopped, interrupted or killed keep their usage."""

import signal

import pytest

from tests.support.runs import (
    SHORT_LIMIT_MS,
    bash,
    figures,
    once,
    spend,
    states,
    stops,
    tally,
    times,
    write_workflow,
)

HANG = "sleep 100"


def after(name, trace="tally"):
    return f'until [ -e "$HOME/{name}.{trace}" ]; do sleep 0.02; done'


def test_after_a_crash_the_usage_file_is_read_again_and_the_run_pauses(cli):
    crash = once("b", f"{spend(7, 1)}; kill -9 $PPID; {HANG}")
    write_workflow(
        cli,
        "w",
        bash("a", tally("a"), spend(40, 4)),
        bash("b", tally("b"), crash, spend(60, 6), depends_on=["a"]),
    )
    cli.spawn("run", "w").finish(-signal.SIGKILL)

    paused = cli.json("show", "last")
    assert paused["status"] == "paused" and "b" in paused["error"]
    assert stops(paused) == [("b", "uncertain", "lease_lost")]
    assert figures(paused["metadata"]["usage"]) == (47, 5, False)
    assert times(cli, "b") == 1

    done = cli.json("resume", "last")
    assert figures(done["usage"]) == (107, 11, False)
    assert figures(done["completed_usage"]) == (100, 10, True)
    assert (times(cli, "a"), times(cli, "b")) == (1, 2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_pauses_the_run(cli, wait_until, number):
    write_workflow(cli, "w", bash("a", spend(500, 40), once("a", f"{tally('a')}; {HANG}")))
    run = cli.spawn("run", "w", "--json")
    wait_until(lambda: times(cli, "a"))
    run.send(number)
    paused = run.finish(3).json
    assert stops(paused) == [("a", "stopped", "shutdown")]
    assert figures(paused["metadata"]["usage"]) == (500, 40, False)
    assert figures(cli.json("resume", "last")["usage"]) == (1000, 80, False)


def test_cancel_from_another_terminal_stores_the_totals(cli, wait_until):
    write_workflow(cli, "w", bash("a", spend(1000, 250), tally("a"), HANG))
    run = cli.spawn("run", "w", "--json")
    wait_until(lambda: times(cli, "a"))
    cli("cancel", "last", status=None)
    cancelled = run.finish(1).json
    assert cancelled["status"] == "cancelled"
    assert stops(cancelled) == [("a", "uncertain", "cancelled")]
    assert figures(cancelled["metadata"]["usage"]) == (1000, 250, False)
    cli("resume", "last", status=2)


def _stopped_review(cli, how, *more):
    review = bash("review", spend(300, 41), tally("review"), once("review", HANG), "echo good")
    review |= {"superseded_by": ["tests"]} if how == "superseded" else {"timeout": SHORT_LIMIT_MS}
    tests = bash("tests", after("review", "once"), 'test -e "$HOME/mended"')
    write_workflow(cli, "w", review, tests, *more)


@pytest.mark.parametrize("how", ["superseded", "timeout"])
def test_a_stop_is_replayed_after_a_crash_before_the_terminal_write(cli, how):
    _stopped_review(cli, how)
    crash = {"RUNTALLY_CRASH_AT": "executor.end.before_commit"}
    cli.spawn("run", "w", env=crash).finish(-signal.SIGKILL)
    recovered = cli.json("resume", "last", status=1)
    assert recovered["status"] == "failed"
    assert stops(recovered) == [("review", "stopped", how)]
    assert figures(recovered["metadata"]["usage"]) == (300, 41, False)
    assert times(cli, "review") == 1


@pytest.mark.parametrize("how", ["superseded", "timeout"])
def test_a_stop_is_replayed_after_a_gate_and_tried_again_by_resume(cli, how):
    gate = {"id": "gate", "approval": {"message": "Go on?"}, "trigger_rule": "all_done"}
    _stopped_review(cli, how, gate | {"depends_on": ["review", "tests"]})
    cli("run", "w", status=3)
    failed = cli.json("approve", "last", status=1)
    assert stops(failed) == [("review", "stopped", how)]
    assert times(cli, "review") == 1
    cli.write(f"{cli.env['HOME']}/mended", "")
    assert states(cli.json("resume", "last", status=3))["review"] == "completed"
    assert times(cli, "review") == 2


def test_resume_holds_a_superseded_node_until_its_check_has_ended(cli):
    write_workflow(
        cli,
        "w",
        bash("review", spend(300, 41), tally("review"), HANG, superseded_by=["tests"]),
        bash("tests", after("review"), "sleep 0.3; exit 1"),
    )
    cli("run", "w", status=1)
    again = cli.json("resume", "last", status=1)
    assert times(cli, "review") == 1
    assert states(again) == {"review": "superseded", "tests": "failed"}
    assert figures(again["usage"]) == (300, 41, False)


def test_a_superseded_node_runs_once_its_check_passes_after_an_answer(cli):
    after_tests = {"depends_on": ["tests"], "trigger_rule": "all_done"}
    write_workflow(
        cli,
        "w",
        bash("tests", once("tests", "exit 1")),
        bash("review", "true", superseded_by=["tests"], **after_tests),
        {"id": "gate", "approval": {"message": "Go on?"}, **after_tests},
    )
    assert states(cli.json("run", "w", status=3))["review"] == "superseded"
    assert states(cli.json("approve", "last", status=None))["review"] == "completed"


def test_a_node_superseded_before_it_is_sent_leaves_the_total_exact(cli):
    entry = {"node": "triage", "when": "$triage.output == 'trivial'"}
    write_workflow(
        cli,
        "w",
        bash("triage", spend(10, 1), "echo trivial"),
        bash("review", tally("review"), depends_on=["triage"], superseded_by=[entry]),
        bash("ship", "true", depends_on=["triage", "review"], trigger_rule="one_success"),
    )
    run = cli.json("run", "w")
    assert states(run)["review"] == "superseded" and times(cli, "review") == 0
    assert figures(run["usage"]) == (10, 1, True)


def test_a_timeout_is_retried_only_when_all_errors_are(cli):
    retry = {"max_attempts": 1, "delay_ms": 1000}
    write_workflow(
        cli,
        "w",
        bash("plain", tally("plain"), HANG, timeout=SHORT_LIMIT_MS, retry=retry),
        bash("all", tally("all"), HANG, timeout=SHORT_LIMIT_MS, retry=retry | {"on_error": "all"}),
    )
    cli("run", "w", status=1)
    assert (times(cli, "plain"), times(cli, "all")) == (1, 2)


def test_usage_survives_a_crash_in_the_third_iteration(cli):
    third = f'[ "$(wc -l < "$HOME/step.tally")" -ne 3 ] || {{ kill -9 $PPID; {HANG}; }}'
    step = bash("step", tally("step"), spend(10, 1), third, "echo $LOOP_PREV.step.output.")
    group = {"max_iterations": 9, "until_bash": "[ $step.output = .... ]", "nodes": [step]}
    write_workflow(cli, "w", {"id": "loop", "loop_group": group})
    cli.spawn("run", "w").finish(-signal.SIGKILL)
    done = cli.json("resume", "last")
    assert done["nodes"]["loop"]["output"] == "...."
    assert times(cli, "step") == 5
    assert figures(done["usage"]) == (50, 5, False)
    assert figures(done["completed_usage"]) == (40, 4, True)


def test_a_loop_that_used_up_its_iterations_starts_a_fresh_round(cli):
    step = bash("step", tally("step"), spend(10, 1), 'wc -l < "$HOME/step.tally"')
    group = {"max_iterations": 2, "until_bash": "[ $step.output -ge 4 ]", "nodes": [step]}
    write_workflow(cli, "w", {"id": "loop", "loop_group": group})
    cli("run", "w", status=1)
    assert figures(cli.json("resume", "last")["usage"]) == (40, 4, True)


def test_a_function_that_cannot_be_stopped_still_has_its_usage_counted(cli):
    cli.write(
        "steps.py",
        """
        import os, time

        def stubborn(context):
            while not context.stopped:
                time.sleep(0.01)
            time.sleep(0.3)
            context.report_usage(input_tokens=30, output_tokens=3, model="claude-sonnet-4-6")
            open(os.path.expanduser("~/late.tally"), "w").close()
        """,
    )
    late = {"id": "late", "call": "steps:stubborn", "timeout": SHORT_LIMIT_MS}
    write_workflow(cli, "w", late, bash("other", after("late")))
    assert figures(cli.json("run", "w", status=1)["usage"]) == (30, 3, False)


def test_after_a_gate_a_failed_script_runs_again_and_a_failed_model_call_does_not(
    cli, model_server
):
    prompt = '[[model say="no json"]]'
    ask = {"id": "ask", "prompt": prompt, "output_format": {"type": "object"}, "model": "gpt-5.5"}
    gates = [
        {"id": "one", "approval": {"message": "?"}, "depends_on": ["never"]},
        {"id": "two", "approval": {"message": "?"}, "depends_on": ["one"]},
    ]
    gates[0]["trigger_rule"] = "all_done"
    scripts = bash("shaky", once("shaky", "exit 1")), bash("never", "false")
    write_workflow(cli, "w", ask, *scripts, *gates, provider="openai")
    cli("run", "w", status=3)
    cli("approve", "last", status=3)
    ended = states(cli.json("approve", "last", status=1))
    assert (ended["shaky"], ended["ask"], ended["two"]) == ("completed", "failed", "completed")
    assert len(model_server.requests()) == 1
