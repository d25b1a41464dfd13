"""A fork takes the result of a node on another branch only if that result was the last word."""

from tests.support.runs import bash, states, tally, times, write_workflow


def test_a_node_that_a_check_superseded_runs_if_the_check_passes_in_the_fork(cli):
    write_workflow(
        cli,
        "w",
        bash("test", "test -e mended"),
        bash("review", "test -e mended || sleep 60", superseded_by=["test"]),
        bash("beside", tally("beside"), superseded_by=["test"]),
        bash("other", "true"),
    )
    cli.write("mended", "")
    cli("run", "w")
    cli("fork", "last", "--from", "test")
    assert times(cli, "beside") == 1

    (cli.project / "mended").unlink()
    failed = cli.json("run", "w", status=1)
    cli.write("mended", "")
    assert states(failed)["review"] != "completed"
    # The failed check runs again wherever the fork starts, since it could not complete otherwise.
    for start in ("other", "test"):
        assert states(cli.json("fork", failed["run_id"], "--from", start))["review"] == "completed"


def test_a_call_that_waited_for_its_provider_is_made_in_the_fork(cli, model_server):
    prompt = "[[model tag=ask fail=429 fail_times=1 retry_after=3600]]"
    ask = {"id": "ask", "prompt": prompt, "provider": "anthropic", "model": "claude-haiku-4-5"}
    write_workflow(cli, "w", ask, bash("other", "true"))
    cli("run", "w", "--no-wait", status=None)
    assert cli.json("show", "last")["pause"]["reason"] == "quota"
    assert states(cli.json("fork", "last", "--from", "other"))["ask"] == "completed"
