"""Whatever a node says, its events get through, in few writes."""

import json

from tests.support.programs import require_program
from tests.support.runs import bash, figures, spend, tally, times, write_workflow


def test_a_refused_event_is_set_aside_and_the_total_says_so(cli, wait_until):
    accounting, _ = cli.serve()
    wait = 'until [ -e "$HOME/go" ]; do sleep 0.05; done'
    write_workflow(cli, "w", bash("a", tally("a"), wait), bash("b", spend(60, 6), depends_on=["a"]))
    run_id = cli.json("run", "w", "--detach")["run_id"]
    wait_until(lambda: times(cli, "a"))
    squatter = {"run_id": run_id, "invocation": 1, "sequence": 3, "node_id": "x"}
    request = {"events": [squatter | {"node_skipped": {}}]}
    method = "runtally_api.accounting.v1.AccountingService/RecordEvents"
    header = f"authorization: Bearer {cli.env['RUNTALLY_TOKEN']}"
    arguments = ("-plaintext", "-H", header, "-d", json.dumps(request), accounting.address, method)
    cli.spawn(*arguments, program=[require_program("grpcurl")]).finish()
    cli.write(f"{cli.env['HOME']}/go", "")
    cli("watch", run_id)
    assert figures(cli.json("show", run_id)["metadata"]["usage"]) == (60, 6, False)


def test_a_chatty_call_costs_few_events(cli):
    cli.write(
        "steps.py",
        """
        def chatty(context):
            for _ in range(10_000):
                context.report_usage(input_tokens=3, output_tokens=1, model="claude-sonnet-4-6")
        """,
    )
    write_workflow(cli, "w", {"id": "a", "call": "steps:chatty"})
    run = cli.json("run", "w")
    assert figures(run["usage"]) == (30_000, 10_000, True)
    assert len(cli.json("events", "last")) < 500


def test_bytes_that_are_not_text_and_huge_errors_block_nothing(cli):
    cli.write(
        "steps.py",
        """
        def broken(context):
            raise ValueError("\\0\\ud800" * 3_000_000)
        """,
    )
    binary = bash("binary", r"printf 'a\0b\377'", spend(1, 1, model="m\0" * 10_000))
    write_workflow(cli, "w", binary, {"id": "broken", "call": "steps:broken"})
    run = cli.json("run", "w", status=1)
    assert figures(run["usage"]) == (1, 1, True)
    assert run["nodes"]["binary"]["output"].startswith("a")


def test_a_read_only_command_ships_what_a_dead_process_left(cli):
    cli.write(
        "steps.py",
        """
        async def fifty(context):
            for _ in range(50):
                context.report_usage(input_tokens=9, output_tokens=1, model="own", cost_usd=0.02)
        """,
    )
    write_workflow(cli, "w", {"id": "a", "call": "steps:fifty"})
    crash = {"RUNTALLY_CRASH_AT": "executor.outbox.after_commit:2"}
    cli.spawn("run", "w", env=crash).finish(-9)
    assert float(cli.json("spend")["total"]["cost_usd"]) == 1
