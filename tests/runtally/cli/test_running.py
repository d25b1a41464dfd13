"""Embedded `run`, `resume`, the gates and `cancel`, through the real command."""

import shlex
import signal
import sys

import pytest

from tests.support.waiting import wait_until


def spend(input_tokens, output_tokens):
    counts = f'"input_tokens": {input_tokens}, "output_tokens": {output_tokens}'
    return f"""echo '{{"model": "claude-sonnet-4-6", {counts}}}' >> "$RUNTALLY_USAGE_FILE" """


FLAKY = f"""
nodes:
  - id: a
    bash: |
      {spend(40, 4)}
      echo a >> ran; echo "plan for $ARGUMENTS"
  - id: b
    depends_on: [a]
    bash: |
      test -e mended || {{ echo "not mended" >&2; exit 7; }}
      {spend(60, 6)}
      echo "built $a.output"
"""
WAITS = f"""
nodes:
  - id: slow
    bash: |
      test -e started && exit
      {spend(40, 4)}
      touch started; sleep 100
"""
GATE = """
nodes:
  - id: ask
    approval:
      message: Ship it?
      decisions: [{id: approve, label: Ship}, {id: hold-back, label: Wait}]
  - id: after
    depends_on: [ask]
    bash: echo "$ask.output.decision, $ask.output.text"
"""


def figures(totals):
    return totals["input_tokens"], totals["output_tokens"], totals["cost_usd"], totals["complete"]


def suggested(printed):
    """The arguments of the command on the last line."""
    return shlex.split(printed.splitlines()[-1].partition("runtally ")[2])


def started(cli, *arguments):
    process = cli.spawn("run", *arguments)
    wait_until(lambda: (cli.project / "started").exists() or not process.alive)
    return process


def test_a_failure_ends_with_its_cause_and_a_command_that_resumes(cli, database_url):
    cli.workflow("flaky", FLAKY)
    failed = cli("run", "flaky", "two", "words", "--db", database_url, status=1)
    assert "not mended" in failed.stdout.splitlines()[-2]
    assert "a: completed" in failed.stderr

    cli.write("mended", "")
    has_password = database_url.startswith("postgres")
    assert (database_url in failed.stdout) != has_password
    run = cli.json(*suggested(failed.stdout.replace("THE_SAME_URL", database_url)))
    assert figures(run["metadata"]["usage"]) == (100, 10, "0.00045", True)
    assert run["nodes"]["a"]["restored"]
    assert run["nodes"]["b"]["output"] == "built plan for two words"
    assert (cli.project / "ran").read_text() == "a\n"
    assert not list(cli.home.glob("*.db"))

    refused = cli("resume", "last", "--db", database_url, status=2)
    assert refused.stderr.count("\n") == 1
    assert "completed" in refused.stderr


def test_a_budget_failure_suggests_a_limit_that_lets_the_run_go_on(cli):
    cli.workflow("flaky", FLAKY.replace("echo a >> ran;", "test -e mended || sleep 100;"))
    stopped = cli("run", "flaky", "--max-tokens", 40, status=1)
    assert suggested(stopped.stdout)[-2:] == ["--max-tokens", "80"]


def test_a_run_works_in_a_worktree_from_anywhere_in_the_repository(cli):
    cli.workflow("touch", "nodes: [{id: a, bash: 'touch made; echo $BASE_BRANCH'}]")
    deep = cli.write("src/deep/file", "").parent
    cli.make_repository()
    printed = cli("run", "touch", "--branch", "mine", "--base", "main", cwd=deep).stdout
    run = cli.json("show", "last")
    assert printed.startswith("main\n")
    assert run["branch"] == "mine"
    assert f"Worktree {run['directory']} Branch mine" in " ".join(printed.split())
    assert cli.git("status", "--short", cwd=run["directory"]) == "?? made"
    assert cli.git("status", "--short") == ""

    cli("run", "touch", "--no-worktree", cwd=deep)
    assert cli.git("status", "--short") == "?? made"


@pytest.mark.parametrize("path", [".runtally/workflows/w.yaml", "flows/w.yaml", "../w.yaml"])
def test_reload_finds_the_edited_file_from_another_directory(cli, path):
    text = "name: w\nnodes: [{id: a, bash: 'echo a >> ran'}, {id: b, depends_on: [a], bash: %s}]"
    file = cli.write(path, text % "ehco")
    run_id = cli.json("run", path, status=1)["run_id"]
    cli.write(path, text % "echo fixed")
    where = ["--workflow", file] if path.startswith("..") else []
    assert (
        cli.json("resume", run_id, "--reload", *where, cwd="/")["nodes"]["b"]["output"] == "fixed"
    )
    assert (cli.project / "ran").read_text() == "a\n"


def test_nothing_that_a_function_prints_or_should_not_see_gets_out(cli, tmp_path):
    cli.write(
        "noisy.py",
        """
        import atexit, os, subprocess, sys
        from runtally import CallContext

        def talk(context: CallContext):
            print("by print")
            print("by the original stream", file=sys.__stdout__)
            os.write(1, b"by descriptor")
            subprocess.run(["echo", "by a child"])
            atexit.register(print, "at exit")
            return sorted({"RUNTALLY_TOKEN", "RUNTALLY_DB"} & set(os.environ))
        """,
    )
    cli.workflow("noisy", "nodes: [{id: a, call: 'noisy:talk'}]")
    secrets = {"RUNTALLY_TOKEN": "secret-token", "RUNTALLY_DB": f"sqlite:///{tmp_path}/own.db"}
    done = cli("run", "noisy", "--json", env=secrets)
    assert done.json["nodes"]["a"]["output"] == "[]"
    assert "by a child" in done.stderr
    assert (tmp_path / "own.db").exists()


def test_the_text_of_nodes_never_reaches_a_terminal_as_escapes(cli):
    escapes = r"printf '\033]0;title\007\033[2J[bold]x'"
    cli.workflow("ok", f"nodes:\n- id: a\n  bash: |\n    {escapes}")
    cli.workflow("bad", f"nodes:\n- id: a\n  bash: |\n    {escapes} >&2; exit 1")
    for done in (cli("run", "ok"), cli("run", "bad", status=1)):
        assert "[bold]x" in done.stdout
        assert not {"\x1b", "\x07"} & set(done.stdout + done.stderr)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_pauses_the_run_and_keeps_its_usage(cli, number):
    cli.workflow("waits", WAITS)
    process = started(cli, "waits", "--json")
    process.interrupt() if number == signal.SIGINT else process.send(number)
    run = process.finish(3).json
    assert figures(run["metadata"]["usage"]) == (40, 4, "0.00018", False)
    assert [call["stop_reason"] for call in run["stopped_calls"]] == ["shutdown"]
    assert cli.json("resume", "last")["status"] == "completed"


def test_a_second_ctrl_c_leaves_although_a_function_blocks_the_loop(cli):
    cli.write(
        "stuck.py",
        """
        import pathlib, time

        async def block(context):
            if not pathlib.Path("started").exists():
                pathlib.Path("started").touch()
                time.sleep(100)
        """,
    )
    cli.workflow("stuck", "nodes: [{id: a, call: 'stuck:block'}]")
    process = started(cli, "stuck")
    wait_until(lambda: process.send(signal.SIGINT) or not process.alive)
    process.finish(130)
    assert cli.json("resume", "last")["status"] == "completed"


def test_another_terminal_watches_and_cancels_but_cannot_resume(cli):
    cli.workflow("waits", WAITS)
    running = started(cli, "waits", "--quiet")
    leaving, staying = cli.spawn("watch", "last"), cli.spawn("watch", "last", "--json")
    for watcher in (leaving, staying):
        watcher.wait_for("slow: running")
    leaving.interrupt()
    assert "runtally cancel" in leaving.finish(130).stderr
    assert cli("resume", "last", status=2).stderr.count("\n") == 1

    assert cli.json("cancel", "last")["status"] == "cancelled"
    assert running.finish(1).stderr == ""
    assert figures(staying.finish(0).json["usage"]) == (40, 4, "0.00018", False)
    cli("watch", "last", "--exit-status", status=1)


def test_a_watch_ends_when_the_runs_process_is_killed(cli):
    cli.workflow("waits", WAITS)
    running = started(cli, "waits")
    watcher = cli.spawn("watch", "last", "--exit-status")
    watcher.wait_for("slow: running")
    running.kill()
    assert "runtally resume" in watcher.finish(3).stdout


def test_a_gate_pauses_and_lists_the_commands_that_answer_it(cli):
    cli.workflow("gate", GATE)
    paused = cli("run", "gate", status=3).stdout
    assert "Ship it?" in paused
    cli("decide", "last", "nonsense", status=2)
    assert cli(*suggested(paused), "not", "today").stdout.startswith("hold-back, not today\n")


def test_rejecting_a_plain_gate_cancels_the_run(cli):
    cli.workflow("gate", "nodes: [{id: ask, approval: {message: Go on}}]")
    cli("run", "gate", status=3)
    assert cli.json("reject", "last", "no", status=1)["status"] == "cancelled"


def test_the_same_idempotency_key_starts_one_run(cli):
    cli.workflow("once", "nodes: [{id: a, bash: 'echo a >> ran'}]")
    first, second = (cli.json("run", "once", "--idempotency-key", "k") for _ in range(2))
    assert first["run_id"] == second["run_id"]
    assert (cli.project / "ran").read_text() == "a\n"


def test_a_dry_run_shows_the_plan_and_touches_nothing(cli):
    cli.workflow(
        "w",
        """
        budget: {max_cost_usd: 2, max_tokens: 900}
        inputs: {goal: {required: true}}
        nodes: [{id: a, bash: touch ran}, {id: b, depends_on: [a], prompt: Go, model: opus}]
        """,
    )
    arguments = ["run", "w", "--dry-run", "--input", "goal=x", "--max-cost", "$0.50"]
    printed = cli(*arguments).stdout
    assert "after a" in printed
    assert "opus" in printed
    assert "$0.50 or 900 tokens" in printed
    plan = cli.json(*arguments, "--model", "haiku")
    assert [use["model"] for use in plan["models"]] == ["haiku"]
    assert "goal" in cli("run", "w", "--dry-run", status=2).stderr
    assert not cli.home.exists()
    assert not (cli.project / "ran").exists()


def test_a_plain_run_imports_nothing_heavy_that_it_does_not_use(cli):
    cli.workflow("w", "nodes: [{id: a, bash: 'true'}]")
    program = [sys.executable, "-X", "importtime", "-m", "runtally"]
    timings = cli.spawn("run", "w", program=program).finish().stderr.splitlines()
    imported = {line.rpartition("| ")[2].strip() for line in timings}
    assert "grpc" in imported
    heavy = {"rich", "jinja2", "alembic", "structlog", "genai_prices", "jsonschema", "psycopg"}
    assert not heavy & imported
