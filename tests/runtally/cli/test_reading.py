from tests.support.runs import SHORT_LIMIT_MS, bash, spend, write_workflow


def test_runs_are_listed_newest_first_within_80_columns(cli):
    assert cli.json("runs") == []
    name = "a-workflow-with-a-rather-long-name"
    write_workflow(cli, name, bash("a", spend(40, 4), "sleep 100", timeout=SHORT_LIMIT_MS))
    cli.workflow("fine", "nodes: [{id: a, bash: 'true'}]")
    failed, fine = cli.json("run", name, status=1), cli.json("run", "fine")
    assert [run["run_id"] for run in cli.json("runs")] == [fine["run_id"], failed["run_id"]]
    assert "--limit" in cli("runs", "--limit", 1).stderr
    _, row, details = cli("runs", "--status", "failed").stdout.splitlines()
    assert details == "  in project"
    assert len(row) <= 80
    assert row.endswith("PARTIAL")
    assert cli.json("show", row.split()[0])["run_id"] == failed["run_id"]


def test_a_long_result_is_cut_and_output_gives_all_of_it(cli):
    cli.workflow("w", "nodes: [{id: a, bash: 'seq 200000'}]")
    printed = cli("run", "w").stdout
    assert len(printed) < 10_000
    assert "runtally output" in printed
    assert cli("output", "last").stdout == "".join(f"{n}\n" for n in range(1, 200_001))


def test_logs_and_events_tell_what_happened(cli):
    bad_usage = spend(-1, 4)
    cli.workflow(
        "w",
        f"""
        nodes:
          - id: a
            bash: |
              {bad_usage}; printf 'from a' >&2
          - {{id: b, depends_on: [a], bash: 'echo from b'}}
        """,
    )
    cli("run", "w")
    lines = cli("logs", "last").stdout.splitlines()
    assert lines[:3] == [
        "== a (invocation 1, attempt 1) ==",
        "from a",
        "== b (invocation 1, attempt 1) ==",
    ]
    assert [part["text"] for part in cli.json("logs", "last", "b")] == ["from b\n"]
    assert "a, b" in cli("logs", "last", "c", status=2).stderr
    assert "a, b" in cli("output", "last", "c", status=2).stderr
    assert "left out" in cli("events", "last").stdout
    events = [stored["event"] for stored in cli.json("events", "last")]
    assert [event["sequence"] for event in events] == list(range(1, len(events) + 1))


def test_runs_shows_the_cost_after_a_repricing(cli):
    write_workflow(cli, "w", bash("a", spend(1_000_000, 0, "our-model")))
    assert not cli.json("run", "w")["usage"]["cost_complete"]
    cli.write(cli.home / "prices.yaml", "models: {our-model: {input: 2, output: 4}}")
    cli("reprice")
    (run,) = cli.json("runs")
    for totals in run["metadata"].values():
        assert (totals["cost_usd"], totals["cost_complete"]) == ("2", True)
