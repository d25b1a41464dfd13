"""Seeing what an agent changed, and redoing one step without paying for the rest again."""

import json
from pathlib import Path

import pytest

from tests.support.runs import bash, figures, once, spend, states, tally, times, write_workflow

MODELS = {
    "claude": ("claude-opus-4-8", "claude-haiku-4-5"),
    "codex": ("gpt-5.5", "gpt-5.4-mini"),
}
COMMIT = "git add -A && git commit -qm step"


def agent(name, after, command):
    prompt = f"Step {name}. [[model tag={name} in=100 out=10 tools=1 run='{command}']]"
    return {"id": name, "prompt": prompt, "depends_on": [after] if after else []}


def files_in(folder):
    return {path.name: path.read_text() for path in Path(folder).iterdir() if path.name[0] != "."}


@pytest.mark.parametrize("provider", MODELS)
def test_a_fork_pays_only_for_what_it_runs_again(provider, cli, model_server):
    dear, cheap = MODELS[provider]
    cli.write("old.txt", "old\n")
    write_workflow(
        cli,
        "w",
        agent("n1", "", f"echo one > one.txt && {COMMIT}"),
        agent("n2", "n1", "echo two > two.txt && rm old.txt"),
        agent("n3", "n2", "echo three >> one.txt && echo plan > $ARTIFACTS_DIR/plan.md"),
        agent("n4", "n3", "cat *.txt $ARTIFACTS_DIR/* > saw && git status -s >> saw && pwd > at"),
        agent("n5", "n4", f"rm two.txt && echo late > $ARTIFACTS_DIR/late.md && {COMMIT}"),
        provider=provider,
        model=dear,
    )
    cli.make_repository()
    original = cli.json("run", "w")
    paid = len(model_server.requests())
    left = files_in(original["directory"])

    fork = cli.json("fork", "last", "--from", "n4", "--model", cheap)

    again = model_server.requests()[paid:]
    assert [(one["tag"], one["model"]) for one in again] == [
        (tag, cheap) for tag in ("n4", "n4", "n5", "n5")
    ]
    assert set(states(fork).values()) == {"completed"}
    assert figures(fork["usage"]) == (400, 40, True)
    assert figures(cli.json("spend")["total"]) == (*model_server.billed(), True)
    assert fork["forked_from"] == {"run_id": original["run_id"], "node": "n4"}

    assert left["saw"] == "one\nthree\ntwo\nplan\n D old.txt\n M one.txt\n?? saw\n?? two.txt\n"
    assert files_in(fork["directory"]) == left | {"at": f"{fork['directory']}\n"}
    assert files_in(original["directory"]) == left
    assert cli.json("show", original["run_id"]) == original

    committed = cli.json("diff", original["run_id"], "n1")
    loose = cli.json("diff", original["run_id"], "n2")
    assert [file["path"] for file in committed["files"]] == ["one.txt"]
    assert [file["path"] for file in loose["files"]] == ["old.txt", "two.txt"]
    assert "\n-old\n" in loose["patch"] and "\n+two\n" in loose["patch"]

    compared = cli.json("compare", original["run_id"], fork["run_id"])
    assert compared["cheapest"] == fork["run_id"]
    assert compared["nodes_left_out"] == ["n1", "n2", "n3"]
    assert compared["runs"][1]["difference"]["input_tokens"] == 0
    assert [node["restored"] for node in fork["nodes"].values()] == [True] * 3 + [False] * 2
    assert [run["result"] for run in compared["runs"]] == [fork["nodes"]["n5"]["output"]] * 2
    assert [run["changes"]["changed_files"] for run in compared["runs"]] == [4, 4]


def test_resuming_from_a_node_runs_it_and_its_followers_again(cli, model_server):
    ask = {"id": "ask", "prompt": "[[model tag=ask]]", "depends_on": ["first"]}
    write_workflow(
        cli,
        "w",
        bash("first", tally("first"), spend(100, 10)),
        bash("beside", tally("beside")),
        ask,
        bash("after", tally("after"), depends_on=["ask"]),
        bash("check", '[ "$(wc -l < "$HOME/after.tally")" = 2 ]', depends_on=["after"]),
        provider="anthropic",
        model="claude-opus-4-8",
    )
    cli("run", "w", status=1)

    assert "nope" in cli("resume", "last", "--from", "nope", status=2).stderr
    assert "to start from" in cli("resume", "last", "--model", "haiku", status=2).stderr
    run = cli.json("resume", "last", "--from", "ask", "--model", "claude-haiku-4-5")

    assert [times(cli, name) for name in ("first", "beside", "after")] == [1, 1, 2]
    models = [request["model"] for request in model_server.requests()]
    assert models == ["claude-opus-4-8", "claude-haiku-4-5"]
    assert figures(run["usage"]) == (120, 20, True)
    assert figures(cli.json("report", "last")["waste"]["repeated"]) == (10, 5, True)


def test_changes_and_artifacts_come_from_a_remote_executor_until_removed(cli, tmp_path):
    artifact = "cd $ARTIFACTS_DIR; mkdir d; head -c 5000000 /dev/urandom > d/b"
    write_workflow(cli, "w", bash("make", "echo new > new.txt", artifact))
    cli.make_repository()
    cli.serve()

    shown = cli("run", "w", "--directory", cli.project).stdout
    run = cli.json("show", "last")
    assert "0 commits, and 1 file not committed" in shown
    assert "\n+new\n" in cli("diff", "last").stdout
    cli("artifacts", "last", "--output", tmp_path / "copy")
    made = Path(run["artifacts_directory"], "d", "b")
    assert (tmp_path / "copy" / "d" / "b").read_bytes() == made.read_bytes()
    assert json.loads(cli("artifacts", "last", "--json").stdout)[0]["size_bytes"] == 5_000_000

    cli("clean", "last", "--force")
    assert not Path(run["directory"]).exists()
    assert not list(made.parents[2].glob("snapshots"))
    assert "clean" in cli("diff", "last", status=2).stderr


def test_forks_of_a_run_in_a_clone_outlive_its_pruning_and_cleaning(cli):
    cli.write("old.txt", "old\n")
    write_workflow(
        cli,
        "w",
        bash("make", "printf 'a\\0b' > new.bin", "mv old.txt 'new name.txt'"),
        bash("check", '[ ! -e "$HOME/fail" ]', depends_on=["make"]),
    )
    cli.make_repository()
    original = cli.json("run", "w", "--git-url", cli.project)["run_id"]
    middle = cli.json("fork", "last", "--from", "check")
    Path(cli.env["HOME"], "fail").touch()
    cli("fork", "last", "--from", "check", status=1)

    assert cli.json("prune", "--older-than", 0)["pruned_runs"] == 0
    assert "clean that run first" in cli("clean", original, "--force", status=1).stdout
    assert cli.git("log", "--format=%s", cwd=middle["directory"]) == "Start"

    changes = cli.json("diff", original, "make", "--binary")
    assert [tuple(file.values()) for file in changes["files"]] == [
        ("new name.txt", 0, 0, False, "old.txt"),
        ("new.bin", 0, 0, True, None),
    ]
    (cli.project / "patch").write_text(changes["patch"])
    cli.git("apply", "patch")
    assert (cli.project / "new.bin").read_bytes() == b"a\0b"

    cli("cancel", "last", "--abandon")
    assert cli.json("prune", "--older-than", 0)["pruned_runs"] == 3


def test_a_fork_of_a_fork_goes_on_from_what_the_node_first_had(cli, model_server):
    install = "echo 1 | tee deps.linked > deps.changed; ln deps.linked ~/cache"
    cli.write(".gitignore", "deps.*\n")
    write_workflow(
        cli,
        "w",
        bash("install", install),
        {"id": "plan", "prompt": "[[model tag=plan]]", "depends_on": ["install"]},
        {"id": "code", "prompt": "Code.", "depends_on": ["plan"], "persist_session": True},
        bash("later", "echo 2 > deps.changed; ln -f ~/cache ~/other", depends_on=["code"]),
        bash("flaky", once("flaky", "exit 1")),
        provider="codex",
        model="gpt-5.5",
    )
    cli.make_repository()
    original = cli.json("run", "w", status=1)

    forking = cli("fork", "last", "--from", "code", "--json")
    assert "since the node began: deps.changed\n" in forking.stderr
    assert Path(forking.json["directory"], "deps.linked").exists()
    assert original["run_id"] in cli("fork", "last", "--from", "plan", status=2).stderr

    last = cli.json("fork", "last", "--from", "code")
    assert f"use {last['directory']}, never {original['directory']}" in cli("logs", "last").stdout
    (rollout,) = Path(cli.env["HOME"]).rglob(f"rollout-*{last['nodes']['code']['session_id']}*")
    heading = json.loads(rollout.read_text().partition("\n")[0])["payload"]
    assert heading["forked_from_id"] == original["nodes"]["plan"]["session_id"]
