"""Commands that stay through waits, `--detach`, `signal` and `resume --due`, in real processes."""

import os
import re
import shlex
import signal
import time
from contextlib import suppress

import psutil
import pytest

from runtally.client import Client, status_name
from tests.runtally.cli.test_live_view import Terminal
from tests.runtally.cli.test_running import spend
from tests.support.waiting import wait_until

EVENT = """
nodes:
  - {id: ci, wait: {event: checks.done, deadline_ms: 600000}}
  - {id: after, depends_on: [ci], bash: 'echo "$WHO"; echo $ci.output.payload'}
"""


def background_processes(cli):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_background = "runtally.cli.background" in " ".join(process.cmdline())
            if is_background and process.environ().get("RUNTALLY_HOME") == str(cli.home):
                found.append(process)
    return found


@pytest.fixture(autouse=True)
def _end_background_processes(cli):
    yield
    for process in background_processes(cli):
        process.kill()


def test_a_waiting_command_wakes_the_run_with_its_own_environment(cli):
    cli.workflow("w", EVENT)
    starter = cli.spawn("run", "w", env={"WHO": "starter"})
    starter.wait_for("Send the event with: runtally signal")
    assert "ci: waiting" in starter.stderr
    watcher = cli.spawn("watch", "last", env={"WHO": "watcher"})
    watcher.wait_for("Waiting until")
    assert "checks.done" in cli("signal", "last", "checks", status=2).stderr
    signalled = cli("signal", "last", "checks.done", "42", env={"WHO": "signaller"})
    for done in (signalled, starter.finish(), watcher.finish()):
        assert done.stdout.startswith("starter\n42\n")
    assert watcher.stderr.count("after: completed") == 1


def test_ctrl_c_leaves_a_wait_paused_and_a_signal_then_goes_on_itself(cli):
    cli.workflow("w", EVENT)
    starter = cli.spawn("run", "w")
    starter.wait_for("Waiting until")
    starter.interrupt()
    ending = starter.finish(3).stdout
    assert "ci waiting" in " ".join(ending.split()) and "resume --due" in ending
    (line,) = [line for line in ending.splitlines() if line.startswith("Send the event")]
    command = shlex.split(line.partition("runtally ")[2])
    assert cli(*command, "1", env={"WHO": "signaller"}).stdout.startswith("signaller\n1\n")


def test_a_time_that_passed_while_the_command_was_frozen_wakes_the_run(cli):
    cli.workflow("w", "nodes: [{id: cool, wait: {duration_ms: 3000}}]")
    starter = cli.spawn("run", "w", "--json")
    wait_until(lambda: "Waiting until" in starter.stderr or not starter.alive)
    starter.send(signal.SIGSTOP)
    time.sleep(3)
    starter.send(signal.SIGCONT)
    assert starter.finish().json["status"] == "completed"
    assert float(re.search(r"cool +completed +([\d.]+) s", cli("show", "last").stdout)[1]) >= 2.9


def test_resume_due_takes_only_what_is_due_and_runs_tells_the_rest_apart(cli, database_url):
    cli.env["RUNTALLY_DB"] = database_url
    cli.write(cli.home / "config.yaml", "labels: {user: ada, desk: 7, team: own}")
    cli.write(".runtally/config.yaml", "labels: {team: docs}")
    cli.workflow("soon", "nodes: [{id: cool, wait: {duration_ms: 1500}}]")
    cli.workflow("event", EVENT)
    cli.workflow("gate", "nodes: [{id: ask, approval: {message: Ship it, deadline_ms: 600000}}]")
    cli.make_repository()
    soon = cli.json("run", "soon", "--no-wait", "--label", "user=bo", status=3)
    assert soon["labels"] == {"desk": "7", "team": "docs", "user": "bo"}
    cli("run", "event", "--no-wait", "fix the " + "very " * 30, status=3)
    gate = cli.json("run", "gate", "release 1.2", status=3)
    assert gate["gate"]["deadline"] == gate["pause"]["until"]
    (woken,) = wait_until(lambda: cli.json("resume", "--due"))
    assert (woken["run_id"], woken["status"]) == (soon["run_id"], "completed")

    assert [run["run_id"] for run in cli.json("runs", "--waiting")] == [gate["run_id"]]
    assert [run["run_id"] for run in cli.json("runs", "--label", "user=bo")] == [soon["run_id"]]
    listed = cli("runs").stdout
    assert max(map(len, listed.splitlines())) <= 80
    for part in ('"release 1.2" in project on', gate["branch"], "ask asks: Ship it", "checks.done"):
        assert part in listed


def test_a_detached_run_outlives_its_terminal_and_leaves_nothing_behind(cli):
    cli.workflow(
        "w",
        f"""
        nodes:
          - id: work
            bash: |
              {spend(40, 4)}
              echo early >&2; until test -e go; do sleep 0.05; done; echo late >&2
          - {{id: cool, depends_on: [work], wait: {{duration_ms: 300}}}}
          - {{id: plan, depends_on: [cool], bash: 'echo "plan of $WHO"'}}
          - {{id: ask, depends_on: [plan], approval: {{message: Ship it}}}}
          - {{id: ci, depends_on: [ask], wait: {{event: done, deadline_ms: 600000}}}}
          - {{id: last, depends_on: [ci], bash: 'echo "$WHO" | tee $ARTIFACTS_DIR/who'}}
        """,
    )
    cli.write("click.py", "raise SystemExit('a module of the project was imported')")
    starter = cli.spawn("run", "w", "--detach", env={"WHO": "starter"})
    assert "runtally watch" in starter.finish().stdout
    with suppress(ProcessLookupError):
        os.killpg(starter.popen.pid, signal.SIGHUP)
    wait_until(lambda: "$0.00018" in cli("runs").stdout)
    logs = cli.spawn("logs", "last", "work", "--follow")
    wait_until(lambda: "early" in logs._stdout.read_text())
    cli.write("go", "")
    assert logs.finish().stdout.splitlines()[1:] == ["early", "late"]
    wait_until(lambda: not background_processes(cli))
    assert "plan of starter\n\nask asks:\nShip it" in cli("watch", "last").stdout

    cli("approve", "last", "--detach", env={"WHO": "approver"})
    wait_until(lambda: "It goes on by itself" in cli("show", "last").stdout)
    cli("signal", "last", "done", "--detach", env={"WHO": "signaller"})
    wait_until(lambda: not background_processes(cli))
    run = cli.json("show", "last")
    assert (run["status"], run["usage"]["complete"]) == ("completed", True)
    assert cli.home.joinpath(run["artifacts_directory"], "who").read_text() == "approver\n"


def test_a_detached_process_sees_to_a_deadline_and_ends_on_a_cancel(cli):
    cli.workflow("gate", "nodes: [{id: ask, approval: {message: Go on, deadline_ms: 500}}]")
    cli.workflow("event", EVENT)
    late = cli.json("run", "gate", "--detach")["run_id"]
    cli("run", "event", "--detach")
    cli("cancel", "last")
    wait_until(lambda: not background_processes(cli))
    assert "nobody answered" in cli.json("show", late)["error"]


def test_a_terminal_answers_all_four_forms_and_notices_an_answer_from_elsewhere(cli):
    cli.workflow(
        "w",
        """
        nodes:
          - {id: plan, bash: echo the whole plan}
          - {id: a, wait: {attention: Found anything, deadline_ms: 600000}, depends_on: [plan]}
          - {id: b, wait: {attention: Ship, form: approval}, depends_on: [a]}
          - id: c
            depends_on: [b]
            wait: {attention: Base, form: select, options: [{id: main}, {id: dev}]}
          - id: d
            depends_on: [c]
            wait: {attention: Which, form: multi_select, options: [{id: xx}, {id: yy}, {id: zz}]}
          - id: last
            depends_on: [d]
            bash: echo got $a.output.text $b.output.decision $c.output.decision $d.output.decisions
        """,
    )
    terminal = Terminal(cli, "run", "w", env=cli.env | {"TERM": "xterm"})
    try:
        terminal.answer("Your answer", "a typo")
        assert b"the whole plan" in terminal.shown and b"unless answered by" in terminal.shown
        terminal.wait_for("approve, reject")
        cli("reject", "last", status=3)
        terminal.answer("main, dev", "d")
        terminal.answer("go with dev", "")
        terminal.answer("one or more", "z, q")
        terminal.answer("'q' is none", "z, x")
        terminal.answer("go with zz,xx", "")
        terminal.wait_for('got a typo reject dev ["zz","xx"]')
        assert terminal.process.wait(60) == 0
    finally:
        terminal.process.kill()


def test_a_served_run_gets_the_configs_labels_and_its_wait_outlasts_the_executor(cli):
    _, executor = cli.serve()
    cli.write(cli.home / "config.yaml", "labels: {user: ada}")
    cli.workflow("w", EVENT)
    starter = cli.spawn("run", "w", "--json")
    starter.wait_for("Waiting until")
    executor.stop()
    executor.start()
    cli("signal", "last", "checks.done", "7", "--detach")
    run = starter.finish().json
    assert (run["nodes"]["after"]["output"].strip(), run["labels"]) == ("7", {"user": "ada"})


def test_the_python_client_returns_at_a_wait_unless_asked_to_stay(cli):
    cli.workflow("w", EVENT + "  - {id: cool, depends_on: [after], wait: {duration_ms: 1000}}")
    with Client(home=cli.home, user="ada") as client:
        run = client.start("w", project=cli.project, wait=True)
        assert run.pause.reason == "wait" and not client.wake() and not client.list(waiting=True)
        assert run.owner == "ada"
        client.signal(run.run_id, "checks.done", "1")
        assert status_name(client.wait(run.run_id, through_waits=True)) == "completed"
