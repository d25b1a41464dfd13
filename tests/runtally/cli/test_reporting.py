"""The commands that account for usage, through the real command line and both services."""

import csv
import io
import json

import pytest

from tests.support.archon import Archon, spent
from tests.support.runs import bash, spend, write_workflow

WORKFLOW = """
nodes:
  - id: a
    bash: |
      echo '{"model": "mine", "input_tokens": 400000, "output_tokens": 0}' >> "$RUNTALLY_USAGE_FILE"
  - id: b
    depends_on: [a]
    bash: |
      echo '{"model": "mine", "input_tokens": 100000, "output_tokens": 0}' >> "$RUNTALLY_USAGE_FILE"
      test -e fixed
"""


@pytest.fixture(autouse=True)
def _workflow(cli):
    cli.workflow("work", WORKFLOW)


def set_price(cli):
    cli.home.mkdir(exist_ok=True)
    (cli.home / "prices.yaml").write_text("models:\n  mine: {input: 2, output: 10}\n")


def test_a_resumed_run_in_report_compare_and_spend(cli):
    set_price(cli)
    resumed = cli.json("run", "work", "--no-worktree", "--label", "team==1+1", status=1)["run_id"]
    cli.write("fixed", "")
    cli("resume", resumed)
    clean = cli.json("run", "work", "--no-worktree")["run_id"]

    report = cli("report", resumed[:8], "--format", "json").json
    assert {n: t["cost_usd"] for n, t in report["by_invocation"].items()} == {"1": "1", "2": "0.2"}
    assert (report["nodes"]["a"]["restored"], report["waste"]["failed"]["cost_usd"]) == (
        True,
        "0.2",
    )
    assert "| Failed or stopped | 16.7% | 100,000 | 0 | $0.20 |" in cli("report", resumed).stdout
    cli("report", resumed, "-o", "report.html")
    assert (cli.project / "report.html").read_text().count('<g class="attempt ') == 3
    assert cli.json("compare", resumed, "last")["cheapest"] == clean

    text = cli("spend", "--by", "label:team", "--format", "csv").stdout
    rows = [(row["key"], row["cost_usd"]) for row in csv.DictReader(io.StringIO(text))]
    assert rows == [("'=1+1", "1.2"), ("", "1")]
    assert "list-price equivalents" in cli("spend").stdout
    assert "Cost by workflow" in cli("spend", "--format", "html").stdout
    assert cli.json("spend", "--until", "2001-01-01")["rows"] == []


def test_reprice_corrects_history_and_records_it(cli):
    cli("run", "work", "--no-worktree", status=1)
    assert cli.json("spend")["unpriced"] == ["mine"]
    assert "No price for: mine" in cli("reprice").stdout
    assert "No usage of mien" in cli("reprice", "--model", "mien").stdout
    set_price(cli)

    dry_run = cli("reprice", "--dry-run").stdout
    assert "nothing was changed" in dry_run
    assert "$1.00" in dry_run and "≥" not in dry_run
    [change] = cli.json("reprice", "--reason", "new contract")["changes"]

    assert (change["old_cost_usd"], change["new_cost_usd"]) == (None, "1")
    assert cli.json("spend")["total"]["cost_usd"] == "1"
    assert cli("reprice", "--history").stdout.count("new contract") == 1


def test_reprice_marks_a_cost_that_is_a_lower_bound(cli):
    write_workflow(cli, "w", bash("a", spend(1_000_000, 5, model="half")))
    cli("run", "w")
    cli.write(cli.home / "prices.yaml", "models: {half: {input: 1.5}}")
    assert "≥$1.50" in cli("reprice", "--dry-run").stdout
    [change] = cli.json("reprice")["changes"]
    assert (change["new_cost_usd"], change["new_cost_complete"]) == ("1.5", False)


def test_a_standing_budget_is_set_enforced_listed_and_deleted(cli):
    set_price(cli)
    cli("budget", "set", "team=a", "--per", "month", "--tz", "Asia/Tokyo", "--max-cost", "0.5")
    cli.write("fixed", "")

    failed = cli.json("run", "work", "--no-worktree", "--label", "team=a", status=1)

    assert "team=a" in failed["error"]
    [budget] = cli.json("budget", "list")
    assert (budget["max_cost_usd"], budget["spent"]) == ("0.5", failed["usage"])
    assert "month (Asia/Tokyo)  $0.50" in cli("budget", "list").stdout
    cli("budget", "delete", "team=a", "--per", "month")
    assert cli.json("budget", "list") == []


def test_imported_runs_are_listed_and_shown_beside_executed_ones(cli):
    archon = Archon(cli.project / "archon.db")
    old = archon.run("old", "failed", total_tokens_in=99, total_tokens_out=9)
    archon.call(old, "a", spent(40, 4, "claude-sonnet-4-6"))
    child = archon.run("kid", "completed", parent=old)
    archon.connection.close()
    new = cli.json("run", "work", "--no-worktree", status=1)["run_id"]

    listed = cli("import", "archon", "archon.db").stdout

    assert old in listed and "99 in / 9 out" in listed and "40 in / 4 out, $0.00018" in listed
    assert [run["run_id"] for run in cli.json("runs", "--status", "failed")] == [new, old]
    assert [run["run_id"] for run in cli.json("runs", "--parent", old[:8])] == [child]
    shown = cli("show", old[:8])
    assert "40 in / 4 out" in shown.stdout and "runtally resume" not in shown.stdout + shown.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["report", "nothing"], "no run matches"),
        (["spend", "--by", "colour"], "label:KEY"),
        (["spend", "--format", "csv"], "contradicts --json"),
        (["import", "archon", "none.db"], "is not a file"),
        (["import", "archon", "~no-such-user/a.db"], "no user's home"),
    ],
)
def test_a_mistake_is_named(cli, arguments, cause):
    assert cause in json.loads(cli(*arguments, "--json", status=2).stdout)["error"]


def test_a_file_never_gets_another_format_than_its_suffix_says(cli):
    assert "implies csv" in cli("report", "last", "-o", "a.csv", status=2).stderr


def test_a_run_that_is_only_in_the_ledger_is_not_called_missing(cli, tmp_path):
    archon = Archon(tmp_path / "archon.db")
    run_id = archon.run("w")
    archon.connection.close()
    cli("import", "archon", archon.location)
    for command in ("logs", "resume"):
        assert f"{run_id} is only in the ledger" in cli(command, run_id[:8], status=2).stderr
    assert "no run matches" in cli("watch", "nope", status=2).stderr


def test_a_report_goes_to_stdout_or_names_the_file_that_is_full(cli):
    assert "\nLabel:Team " in cli("spend", "--by", "label:Team", "-o", "-").stdout
    assert "cannot write to /dev/full" in cli("spend", "-o", "/dev/full", status=1).stderr
