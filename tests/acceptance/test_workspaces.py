"""Worktrees keep runs apart, and cleaning them never discards work."""

import shlex
import shutil
from pathlib import Path

from tests.support.runs import bash, once, tally, times, write_workflow


def test_a_run_gets_a_worktree_that_resume_reuses(cli):
    cli.write(".gitignore", ".env\n")
    cli.write(".env", "KEY=1\n")
    cli.write(".runtally/config.yaml", "worktree: {copyFiles: [.env]}\n")
    write_workflow(
        cli,
        "w",
        bash("a", "echo draft > notes; echo $BASE_BRANCH"),
        bash(
            "b", once("b", "exit 1"), "cat notes .env; git branch --show-current", depends_on=["a"]
        ),
    )
    cli.make_repository()
    cli("run", "w", status=1)
    done = cli.json("resume", "last")
    assert done["nodes"]["a"]["output"] == "main"
    assert done["nodes"]["b"]["output"] == f"draft\nKEY=1\nruntally/w-{done['run_id'][:8]}"
    assert cli.git("status", "--porcelain") == ""


def test_a_run_whose_worktree_is_gone_says_how_to_get_it_back(cli):
    commit = bash("a", "echo draft > notes; git add notes; git commit -qm work")
    write_workflow(cli, "w", commit, bash("b", once("b", "exit 1"), "cat notes", depends_on=["a"]))
    cli.make_repository()
    worktree = Path(cli.json("run", "w", status=1)["directory"])
    shutil.rmtree(worktree)

    error = cli.json("resume", "last", status=1)["error"]
    assert f"{worktree}, where the run works, is gone" in error and not worktree.exists()
    worktree.mkdir()
    assert cli.json("resume", "last", status=1)["error"] == error
    cli.git(*shlex.split(error.split("`")[1])[1:])
    assert cli.json("resume", "last")["nodes"]["b"]["output"] == "draft"


def test_clean_spares_all_work_that_exists_nowhere_else(cli):
    commit = "echo $WORKFLOW_ID > f; git add f; git commit -qm work"
    scripts = {
        "untouched": "true",
        "merged": commit,
        "untracked": "touch new",
        "unmerged": commit,
        "detached": f"git checkout -q --detach; {commit}",
        "left-behind": f"{commit}; git checkout -q --detach main",
        "resumable": "false",
    }
    write_workflow(cli, "w", bash("a", 'eval "$ARGUMENTS"'))
    cli.make_repository()
    runs = {name: cli.json("run", "w", text, status=None) for name, text in scripts.items()}
    cli.git("merge", runs["merged"]["branch"])
    cli("clean", "--older-than", 0)
    left = {name for name, run in runs.items() if Path(run["directory"]).exists()}
    assert left == set(scripts) - {"untouched", "merged"}
    assert runs["untouched"]["branch"] not in cli.git("branch")


def test_a_clone_outlives_the_worktrees_of_its_sub_runs(cli):
    write_workflow(cli, "child", bash("a", "echo work > new && git add new && pwd"))
    write_workflow(cli, "w", {"id": "apart", "workflow": "child", "isolation": "worktree"})
    cli.make_repository()
    run = cli.json("run", "w", "--git-url", cli.project.as_uri())
    clone, worktree = Path(run["directory"]), Path(run["nodes"]["apart"]["output"])
    cli("clean", "--older-than", 0)
    assert cli.git("show", ":new", cwd=worktree) == "work"
    cli.git("reset", "--hard", cwd=worktree)
    for folder in (worktree, clone):
        cli("clean", "--older-than", 0)
        assert not folder.exists()


def test_runs_in_one_checkout_wait_for_each_other(cli, wait_until):
    wait = 'until [ -e "$HOME/go" ]; do sleep 0.05; done'
    write_workflow(cli, "w", bash("a", tally("a"), wait))
    write_workflow(cli, "reader", bash("a", "true"), mutates_checkout=False)
    cli.make_repository()
    first = cli.spawn("run", "w", "--no-worktree")
    wait_until(lambda: times(cli, "a"))
    second = cli.spawn("run", "w", "--no-worktree")
    second.wait_for("another run")
    cli("run", "reader", "--no-worktree")
    assert times(cli, "a") == 1
    cli.write(f"{cli.env['HOME']}/go", "")
    first.finish()
    second.finish()


def test_parallel_children_take_turns_or_get_worktrees(cli):
    write_workflow(cli, "child", bash("a", "mkdir busy && sleep 0.2 && rmdir busy && pwd"))
    write_workflow(
        cli,
        "w",
        {"id": "one", "workflow": "child"},
        {"id": "two", "workflow": "child"},
        {"id": "apart", "workflow": "child", "isolation": "worktree"},
    )
    cli.make_repository()
    run = cli.json("run", "w")
    places = {name: node["output"] for name, node in run["nodes"].items()}
    assert places["one"] == places["two"] == run["directory"] != places["apart"]


def test_a_missing_base_branch_fails_before_anything_runs(cli):
    write_workflow(cli, "w", bash("a", tally("a")))
    cli.make_repository()
    assert "'nope'" in cli.json("run", "w", "--base", "nope", status=1)["error"]
    assert times(cli, "a") == 0


def test_pruning_keeps_totals_and_spares_what_can_be_resumed(cli):
    usage = '{"model": "claude-sonnet-4-6", "input_tokens": 40, "output_tokens": 4}'
    write_workflow(
        cli,
        "w",
        bash("a", f"echo '{usage}' >> $RUNTALLY_USAGE_FILE", "echo kept"),
        bash("b", once("b", "exit 1"), "echo $a.output", depends_on=["a"]),
    )
    failed, done = cli.json("run", "w", status=1), cli.json("run", "w")
    cli("prune", "--older-than", 0)
    pruned = cli.json("show", done["run_id"])
    assert pruned["usage"] == done["usage"] and pruned["nodes"]["a"]["output"] == ""
    assert "kept" not in cli("logs", done["run_id"]).stdout
    assert cli.json("resume", failed["run_id"])["nodes"]["b"]["output"] == "kept"


def test_an_isolated_child_gets_a_worktree_or_fails(cli):
    write_workflow(cli, "child", bash("a", "pwd"), worktree={"enabled": False})
    write_workflow(cli, "w", {"id": "apart", "workflow": "child", "isolation": "worktree"})
    cli.git("init", "--initial-branch=main")
    assert "has no branch" in cli.json("run", "w", status=1)["error"]
    cli.make_repository()
    run = cli.json("run", "w", "--no-worktree")
    assert run["nodes"]["apart"]["output"] != run["directory"]


def test_copied_folders_may_hold_links_that_git_tracks(cli):
    cli.write(".gitignore", "local*\n")
    cli.write("conf/local", "mine\n")
    for link in ("tracked", "local-link"):
        (cli.project / "conf" / link).symlink_to("local")
    cli.write(".runtally/config.yaml", "worktree: {copyFiles: [conf/]}\n")
    write_workflow(cli, "w", bash("a", "cat conf/tracked; readlink conf/local-link"))
    cli.make_repository()
    assert cli.json("run", "w")["nodes"]["a"]["output"] == "mine\nlocal"
