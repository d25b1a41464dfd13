"""The commands against real `runtally serve` processes."""

import signal
import stat
from pathlib import Path

from tests.runtally.cli.test_running import FLAKY, figures
from tests.support.waiting import wait_until

HELD = """
on_uncertain: rerun
nodes:
  - {id: first, bash: 'true'}
  - {id: held, depends_on: [first], bash: 'until test -e go; do sleep 0.05; done'}
"""


def test_a_remote_run_fails_and_resumes_with_the_generated_token(cli, database_url):
    cli("migrate", "--db", database_url)
    cli.serve(db=database_url, token="")
    assert stat.S_IMODE((cli.home / "token").stat().st_mode) == 0o600
    cli.workflow("flaky", FLAKY)
    workspace = Path(cli.json("run", "flaky", "--no-worktree", status=1)["directory"])
    assert not (cli.project / "ran").exists()
    (workspace / "mended").touch()
    assert figures(cli.json("resume", "last")["metadata"]["usage"]) == (100, 10, "0.00045", True)


def test_each_command_needs_only_its_own_service_and_the_right_token(cli):
    cli.serve()
    cli.workflow("w", "nodes: [{id: a, bash: 'echo hello'}]")
    run_id = cli.json("run", "w", "--detach")["run_id"]
    assert cli.json("watch", run_id[:6])["status"] == "completed"
    assert len(cli.json("runs", env={"RUNTALLY_ACCOUNTING": ""})) == 1
    swapped = {"RUNTALLY_ACCOUNTING": cli.env["RUNTALLY_EXECUTOR"]}
    assert "swapped" in cli("spend", env=swapped, status=2).stderr
    assert cli("output", run_id[:6], "a", env={"RUNTALLY_EXECUTOR": ""}).stdout == "hello\n"
    assert (
        cli.json("show", run_id, env={"RUNTALLY_EXECUTOR": ""})["nodes"]["a"]["output"] == "hello"
    )
    assert (
        "RUNTALLY_EXECUTOR" in cli("logs", run_id, env={"RUNTALLY_EXECUTOR": ""}, status=2).stderr
    )
    assert "RUNTALLY_TOKEN" in cli("run", "w", env={"RUNTALLY_TOKEN": "wrong"}, status=2).stderr
    assert {finding["state"] for finding in cli.json("doctor")} == {"ok"}


def test_ctrl_c_leaves_a_remote_run_going_and_a_watch_outlives_the_executor(cli):
    _, executor = cli.serve("--lease-seconds", 3, "--grace-seconds", 0)
    cli.workflow("held", HELD)
    starter = cli.spawn("run", "held", "--directory", cli.project, "--json")
    starter.wait_for("held: running")
    starter.interrupt()
    left = starter.finish(130)
    assert left.json["status"] == "running"
    assert f"runtally watch {left.json['run_id'][:12]}\n" in left.stderr

    watcher = cli.spawn("watch", "last", "--json")
    watcher.wait_for("held: running")
    executor.stop()
    watcher.wait_for("waiting for the executor")
    cli.write("go", "")
    executor.start()
    watched = watcher.finish()
    assert watched.json["status"] == "completed"
    assert watched.stderr.count("first: completed") == 1
    assert watched.stderr.count("held: completed") == 1


def test_options_come_from_variables_and_a_port_in_use_is_named(cli):
    address = cli.server("accounting").address
    server = cli.spawn("serve", "accounting", env={"RUNTALLY_LISTEN": address})
    wait_until(lambda: address in server.stderr or not server.alive)
    assert address in cli("serve", "accounting", "--listen", address, status=2).stderr
    server.send(signal.SIGTERM)
    server.finish(0)


def test_a_run_is_followed_to_its_end_on_another_replica(cli, postgres_url):
    accounting, first = cli.serve("--lease-seconds", 3, db=postgres_url)
    second = cli.server("executor", "--accounting", accounting.address, "--db", postgres_url)
    cli.env["RUNTALLY_EXECUTOR"] += f",{second.address}"
    cli.workflow("held", HELD)
    follower = cli.spawn("run", "held", "--directory", cli.project, "--json")
    follower.wait_for("held: running")
    second.start()
    first.kill()
    cli.write("go", "")
    followed = follower.finish()
    assert followed.json["invocation"] > 1
    assert followed.stderr.count("first: completed") == 1
