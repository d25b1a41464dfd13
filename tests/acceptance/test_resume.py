"""A run that fails and is resumed reports all that it spent, once."""

import stat

import pytest

from tests.support.cli import TOKEN
from tests.support.runs import bash, figures, once, spend, states, tally, times, write_workflow

AGENTS = """
provider: claude
model: claude-sonnet-4-6
nodes:
  - id: a
    prompt: '[[model tag=A in=40 out=4 say="the plan"]]'
  - id: b
    depends_on: [a]
    context: fresh
    retry: {max_attempts: 1, delay_ms: 1000}
    prompt: '[[model tag=B in=60 out=6 say="followed $a.output" fail=400 fail_times=4]]'
"""


@pytest.mark.installed_command
@pytest.mark.parametrize("mode", ["embedded", "served", "served on postgres"])
def test_real_claude_run_fails_resumes_and_stores_its_whole_usage(cli, model_server, mode, request):
    if mode != "embedded":
        cli.serve(db=request.getfixturevalue("postgres_url") if "postgres" in mode else None)
    cli.workflow("agents", AGENTS)

    failed = cli.json("run", "agents", status=1)
    assert states(failed) == {"a": "completed", "b": "failed"}
    assert figures(failed["metadata"]["usage"]) == (40, 4, True)

    done = cli.json("resume", failed["run_id"])
    assert figures(done["metadata"]["usage"]) == (100, 10, True) == (*model_server.billed(), True)
    assert done["metadata"]["usage"]["cost_usd"] == "0.00045"
    assert len(model_server.requests("A")) == 1
    assert done["nodes"]["a"]["restored"] and not done["nodes"]["b"]["restored"]
    assert done["nodes"]["b"]["output"] == "followed the plan"


def test_further_resumes_change_nothing_that_was_counted(cli):
    write_workflow(
        cli,
        "w",
        bash("a", tally("a"), spend(40, 4)),
        bash("b", once("b", spend(20, 2)), 'test -e "$HOME/ok"', depends_on=["a"]),
    )
    runs = [cli.json("run", "w", status=1)]
    runs += [cli.json("resume", "last", status=1) for _ in range(2)]
    cli.write(f"{cli.env['HOME']}/ok", "")
    runs.append(cli.json("resume", "last"))
    for run in runs:
        assert figures(run["metadata"]["usage"]) == (60, 6, True)
        assert figures(run["metadata"]["completed_usage"]) == (40, 4, True)
    assert times(cli, "a") == 1
    assert "only a failed or paused run" in cli("resume", "last", status=2).stderr


def test_a_run_with_no_completed_node_can_be_resumed(cli):
    write_workflow(cli, "w", bash("a", once("a", "exit 1"), "echo fine"))
    cli("run", "w", status=1)
    assert cli.json("resume", "last")["nodes"]["a"]["output"] == "fine"


def test_of_simultaneous_resumes_exactly_one_proceeds(cli, wait_until):
    wait = 'until [ -e "$HOME/go" ]; do sleep 0.05; done'
    write_workflow(cli, "w", bash("a", once("a", "exit 1"), tally("a"), spend(60, 6), wait))
    cli("run", "w", status=1)
    resumes = [cli.spawn("resume", "last") for _ in range(3)]
    wait_until(lambda: sum(resume.alive for resume in resumes) == 1)
    cli.write(f"{cli.env['HOME']}/go", "")
    assert sorted(resume.finish(None).status for resume in resumes) == [0, 2, 2]
    assert times(cli, "a") == 1
    assert figures(cli.json("show", "last")["usage"]) == (60, 6, True)


def test_a_hundred_megabytes_of_outputs_are_restored(cli):
    cli.write(
        "steps.py",
        """
        def check(context):
            for i in range(5):
                assert context.outputs[f"n{i}"] == (f"é{i}\\n" * 5_000_000)[:-1]
        """,
    )
    big = [bash(f"n{i}", f"yes é{i} | head -n 5000000") for i in range(5)]
    shaky = bash("shaky", once("shaky", "exit 1"), depends_on=[node["id"] for node in big])
    check = {"id": "check", "call": "steps:check", "depends_on": ["shaky"]}
    write_workflow(cli, "w", *big, shaky, check)
    cli("run", "w", status=1)
    assert "completed (restored)" in cli("resume", "last").stdout


def test_reload_runs_again_only_what_changed_and_what_depends_on_it(cli):
    def write(b_text, last_text):
        write_workflow(
            cli,
            "w",
            bash("a", tally("a")),
            bash("b", tally("b"), b_text, depends_on=["a"]),
            bash("c", tally("c"), depends_on=["b"]),
            bash("last", last_text, depends_on=["c"]),
        )

    write("true", "ecoh done")
    cli("run", "w", status=1)
    write("true", "echo done; false")
    assert "ecoh" in cli.json("resume", "last", status=1)["error"]
    assert "ecoh" not in cli.json("resume", "last", "--reload", status=1)["error"]
    assert [times(cli, name) for name in "abc"] == [1, 1, 1]
    write(": edited", "echo done")
    cli("resume", "last", "--reload")
    assert [times(cli, name) for name in "abc"] == [1, 2, 2]


def test_a_node_that_read_a_changed_indirect_ancestor_runs_again(cli):
    write_workflow(
        cli,
        "w",
        bash("count", tally("count"), 'wc -l < "$HOME/count.tally"', always_run=True),
        bash("steady", "echo same", depends_on=["count"]),
        bash("reader", "echo $count.output", depends_on=["steady"]),
        bash("last", once("last", "exit 1"), depends_on=["reader"]),
    )
    cli("run", "w", status=1)
    assert cli.json("resume", "last")["nodes"]["reader"]["output"].strip() == "2"


def _waits_between_two_spends(cli, last="true"):
    wait = 'until [ -e "$HOME/go" ]; do sleep 0.05; done'
    write_workflow(
        cli,
        "w",
        bash("a", tally("a"), spend(40, 4)),
        bash("wait", wait, depends_on=["a"]),
        bash("b", tally("b"), spend(60, 6), last, depends_on=["wait"]),
    )


def test_a_run_goes_on_while_accounting_is_down_and_ends_exact(cli, wait_until):
    accounting, _ = cli.serve()
    _waits_between_two_spends(cli)
    run = cli.spawn("run", "w", "--json")
    run.wait_for("a: completed")
    accounting.kill()
    cli.write(f"{cli.env['HOME']}/go", "")
    wait_until(lambda: times(cli, "b"))
    assert cli.json("runs")[0]["status"] == "running"
    accounting.start()
    assert figures(run.finish().json["metadata"]["usage"]) == (100, 10, True)


def test_with_an_emptied_ledger_nothing_is_complete_or_paid_twice(cli, tmp_path):
    accounting, _ = cli.serve()
    _waits_between_two_spends(cli, last=once("b", "exit 1"))
    run = cli.spawn("run", "w", "--json")
    run.wait_for("a: completed")
    accounting.kill()
    accounting.start("--db", f"sqlite:///{tmp_path}/empty.db")
    cli.write(f"{cli.env['HOME']}/go", "")
    failed = run.finish(1).json
    assert figures(failed["metadata"]["usage"]) == figures(failed["usage"]) == (60, 6, False)

    assert "--force" in cli("resume", "last", status=2).stderr
    assert times(cli, "a") == 1
    assert figures(cli.json("resume", "last", "--force")["usage"]) == (160, 16, False)


@pytest.mark.installed_command
def test_secrets_reach_no_node_or_log(cli, postgres_url):
    servers = cli.serve(db=postgres_url)
    write_workflow(cli, "w", bash("env", "env"))
    remote = cli("run", "w", "--json")
    for name in ("RUNTALLY_EXECUTOR", "RUNTALLY_ACCOUNTING"):
        del cli.env[name]
    embedded = cli("run", "w", "--json", env={"RUNTALLY_DB": postgres_url})
    password = postgres_url.split(":")[2].partition("@")[0]
    texts = [remote.stdout, embedded.stdout, *(server.stop().stderr for server in servers)]
    assert all("RUNTALLY_USAGE_FILE" in text for text in texts[:2])
    assert not [text for text in texts if TOKEN in text or password in text]


def test_state_is_private_to_the_user(cli):
    cli.home.mkdir(mode=0o755)
    write_workflow(cli, "w", bash("a", spend(1, 1), 'echo secret | tee "$ARTIFACTS_DIR/x"'))
    cli("run", "w")

    def readable_by_others(folder):
        for path in folder.iterdir():
            if stat.S_IMODE(path.stat().st_mode) & 0o077:
                yield from readable_by_others(path) if path.is_dir() else [path]

    assert list(readable_by_others(cli.home)) == []
