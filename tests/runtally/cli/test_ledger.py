import csv
import io
import sqlite3
from contextlib import closing

from runtally.client import Client
from runtally_api.executor.v1.executor_pb2 import ListRunsRequest
from tests.support.runs import bash, spend, write_workflow


def test_spend_is_split_checked_repaired_and_voided(cli):
    write_workflow(cli, "w", bash("a", spend(100, 10)), inputs={"team": {"default": "x"}})
    labels = {"docs": "team=docs", "formula": "team==1+1"}
    ids = {
        name: cli.json("run", "w", "--label", label, "--input", "team=docs")["run_id"]
        for name, label in labels.items()
    }
    with Client(home=cli.home) as client:
        request = ListRunsRequest(labels={"team": "docs"}, page_size=1)
        listed = client.call(lambda inner: inner.executor.ListRuns(request))
    assert ([run.run_id for run in listed.runs], listed.next_page_token) == ([ids["docs"]], "")

    split = ("spend", "--by", "source", "--by", "label:team", "--since", "2d")
    text = cli(*split, "--where", "run=last", "--format", "csv").stdout
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["source"], row["label:team"], row["input_tokens"]) == ("runtally", "'=1+1", "100")
    assert "by source, label:team" in cli(*split).stdout

    with closing(sqlite3.connect(cli.home / "accounting.db")) as database, database:
        database.execute("UPDATE accounting_spend SET input = 7 WHERE run_id = ?", [ids["docs"]])
    found = cli.spawn("ledger", "verify").finish(1).stdout
    assert f"spend of run {ids['docs']}" in found
    assert cli.json("ledger", "rebuild")["difference_count"]
    cli("ledger", "void", "last", "--reason", "a typo")
    assert "Every sum equals" in cli("ledger", "verify").stdout
    assert [row["usage"]["input_tokens"] for row in cli.json(*split)["rows"]] == [100, 0]
    assert "a typo" in cli("ledger", "voided").stdout
