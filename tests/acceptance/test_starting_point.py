"""A run works on the code that its caller means, and `last` is that caller's own."""

import shlex
import shutil
from pathlib import Path

import pytest

from runtally.client import Client
from service_kit.errors import FailedPrecondition
from tests.runtally.cli.test_live_view import Terminal
from tests.support.cli import RUNTALLY
from tests.support.runs import bash, once, tally, times, write_workflow

GATE = {"id": "ask", "approval": {"message": "Ship?"}}


def commit(cli, name, text):
    cli.write(name, text)
    cli.git("add", name)
    cli.git("commit", "--message", text)
    return cli.git("rev-parse", "HEAD")


def test_on_a_feature_branch_the_caller_chooses(cli):
    write_workflow(cli, "child", bash("a", "cat version"))
    apart = {"id": "apart", "workflow": "child", "isolation": "worktree"}
    write_workflow(cli, "w", bash("a", tally("a"), "cat version"), apart)
    cli.make_repository()
    commit(cli, "version", "old")
    cli.git("switch", "--create", "feature")
    newest = commit(cli, "version", "new")

    refusal = cli("run", "w", status=2).stderr
    assert all(option in refusal for option in ("--from HEAD", "--base main", "--no-worktree"))
    with Client(home=cli.home) as client, pytest.raises(FailedPrecondition, match="--from HEAD"):
        client.start("w", project=cli.project)
    assert times(cli, "a") == 0

    terminal = Terminal(cli, "run", "w", env=cli.env | {"NO_COLOR": "1"})
    try:
        terminal.answer("Start from", "1")
        assert terminal.process.wait(60) == 0
        terminal.wait_for(f"feature at {newest[:12]}")
    finally:
        terminal.process.kill()
    run = cli.json("show", "last")
    assert run["started_from"] == {"ref": "feature", "commit": newest}
    assert [node["output"] for node in run["nodes"].values()] == ["new", "new"]


def test_a_branch_passes_from_a_run_that_is_over_to_the_next(cli):
    write_workflow(cli, "w", bash("a", 'eval "$ARGUMENTS"'))
    cli.make_repository()
    work = "echo one > kept; git add kept; git commit -qm work; echo two > draft; false"
    first = cli.json("run", "w", work, "--branch", "job", status=1)
    again = ("run", "w", "cat kept draft; git branch --show-current", "--branch", "job")
    assert f"cancel --abandon {first['run_id']}" in cli(*again, status=2).stderr
    cli("cancel", "last", "--abandon")
    assert cli.json(*again)["nodes"]["a"]["output"] == "one\ntwo\njob"
    assert Path(first["directory"], "draft").read_text() == "two\n"


def test_linked_worktrees_share_state_variables_and_last(cli, tmp_path):
    cli.write(".gitignore", ".env\n")
    cli.write(f"{cli.env['HOME']}/.archon/.env", "COLOUR=red\nSIZE=big\n")
    cli.write(".archon/.env", "COLOUR=green\nSERVICE_TOKEN=never-to-be-stored\n")
    check = 'test ${#SERVICE_TOKEN} = 18; echo "$SERVICE_TOKEN" >&2'
    write_workflow(cli, "w", bash("a", "set -e", check, 'echo "$COLOUR $SIZE $STATE_DIR"'))
    cli.make_repository()
    linked = tmp_path / "linked"
    cli.git("worktree", "add", linked)

    first, second = cli.json("run", "w"), cli.json("run", "w", cwd=linked)
    assert first["nodes"]["a"]["output"].startswith("green big /")
    assert second["nodes"]["a"]["output"] == first["nodes"]["a"]["output"]
    assert second["project"] == str(cli.project)
    assert cli.json("show", "last")["run_id"] == second["run_id"]
    stored = [file for file in cli.home.rglob("*") if file.is_file()]
    assert [file for file in stored if b"never-to-be-stored" in file.read_bytes()] == []


def test_remote_runs_keep_to_their_caller_and_project(cli, tmp_path, model_server):
    write_workflow(cli, "w", bash("a", "echo $STATE_DIR"), GATE | {"depends_on": ["a"]})
    write_workflow(cli, "agent", {"id": "edit", "prompt": "Fix it"})
    write_workflow(cli, "outer", {"id": "inner", "workflow": "agent"})
    other = shutil.copytree(cli.project, tmp_path / "öther 100%")
    cli.make_repository()
    cli.serve()
    colleague = {"LOGNAME": "colleague"}

    mine = cli.json("run", "w", "ship it", status=3)
    for where in ({"cwd": other}, {"env": colleague}):
        cli("approve", "last", status=2, **where)
        cli("show", "last", status=2, **where)
        theirs = cli.json("run", "w", status=3, **where)
        assert theirs["nodes"]["a"]["output"] != mine["nodes"]["a"]["output"]
    assert theirs["owner"].startswith("colleague@")

    gate_id = mine["gate"]["id"]
    assert mine["message"] == "ship it"
    assert mine["pause"] == {"reason": "gate", "until": None, "events": []}
    assert f"runtally approve {mine['run_id'][:12]} --gate {gate_id}" in cli("show", "last").stdout
    cli("approve", "last", "--gate", "another", status=2)
    done = cli.json("approve", "last", "fine", "--gate", gate_id)
    (answer,) = done["answers"]
    assert done["run_id"] == mine["run_id"]
    assert (answer["gate"], answer["comment"], answer["by"]) == (gate_id, "fine", mine["owner"])

    assert "--empty" in cli("run", "outer", status=2).stderr
    assert model_server.billed() == (0, 0)
    assert cli.json("run", "outer", "--empty")["status"] == "completed"


@pytest.mark.parametrize("folder", ["workspaces/{}", "runs/{}/artifacts"])
def test_a_run_does_not_go_on_without_a_folder_that_it_had(cli, folder):
    last = bash("b", tally("b"), once("b", "exit 1"), depends_on=["a"])
    write_workflow(cli, "w", bash("a", "touch work $ARTIFACTS_DIR/plan"), last)
    gone = cli.home / folder.format(cli.json("run", "w", "--empty", status=1)["run_id"])
    shutil.rmtree(gone)
    error = cli.json("resume", "last", status=1)["error"]
    assert str(gone) in error and "is gone" in error
    assert (times(cli, "b"), gone.exists()) == (1, False)


def test_a_failed_outcome_is_no_success(cli):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    prompt = """[[model json='{"ok": false}']]"""
    verdict = {"id": "a", "prompt": prompt, "provider": "openai", "model": "gpt-5.5"}
    verdict["output_format"] = schema
    write_workflow(cli, "w", verdict, returns="a", outcome_field="ok")
    run = cli.json("run", "w", status=1)
    assert (run["status"], run["outcome"]) == ("completed", "failed")
    assert "completed (outcome failed)" in cli("runs").stdout


def test_a_node_does_not_start_after_another_has_removed_the_artifacts(cli):
    write_workflow(cli, "w", bash("a", "rm -r $ARTIFACTS_DIR"), bash("b", "true", depends_on=["a"]))
    assert "artifacts, is gone" in cli.json("run", "w", status=1)["error"]


def test_a_run_in_a_git_hook_leaves_the_commit_alone(cli):
    write_workflow(cli, "apart", bash("a", "touch stray", "git add stray"))
    write_workflow(cli, "here", bash("a", "git diff --cached --name-only"))
    cli.make_repository()
    commit(cli, "version", "old")
    runtally = shlex.join(RUNTALLY)
    hook = f"#!/bin/sh -e\n{runtally} run apart\n{runtally} run here --no-worktree\n"
    cli.write(".git/hooks/pre-commit", hook).chmod(0o755)

    cli.write("version", "new")
    cli.git("commit", "--all", "--message", "new")

    assert cli.git("show", "--name-status", "--format=") == "M\tversion"
    assert cli.json("show", "last")["nodes"]["a"]["output"] == "version"
