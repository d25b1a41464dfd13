"""Usage with no price stops the call that made it, and leaves the rest of a budget usable."""

from tests.support.runs import bash, spend, stops, write_workflow


def test_an_unpriced_call_does_not_block_its_team(cli):
    write_workflow(cli, "odd", bash("a", spend(10, 1, model="mine"), "sleep 60"))
    write_workflow(cli, "fine", bash("a", spend(100_000, 0)))
    cli("budget", "set", "team=web", "--period", "month", "--max-cost", 5000)
    failed = cli.json("run", "odd", "--label", "team=web", status=1)
    assert stops(failed) == [("a", "stopped", "budget")]
    assert "no price (mine)" in failed["error"]
    assert cli.json("run", "fine", "--label", "team=web")["usage"]["cost_usd"] == "0.3"
