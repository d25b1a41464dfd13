"""A caller knows the id of a run before accounting has any of its events."""

from runtally.client import Client
from runtally.recorder import Recorder
from runtally_api.accounting.v1 import accounting_pb2 as pb
from service_kit.run_ids import is_executors
from tests.support.ledger import Script
from tests.support.waiting import wait_until

USAGE = """echo '{"model": "m", "input_tokens": 100, "output_tokens": 0}' >> $RUNTALLY_USAGE_FILE"""


def test_a_named_token_cannot_begin_a_run_that_an_executor_has_queued(cli, tmp_path):
    tokens = cli.write("tokens", "ann-token run user=ann team=red\nwrite-token write\n")
    accepted, go = ["--accepted-tokens-file", tokens], tmp_path / "go"
    accounting = cli.server("accounting", *accepted).start()
    executor = cli.server("executor", *accepted, "--accounting", accounting.address, "--max-runs=1")
    executor.start(env={"RUNTALLY_TOKEN": "write-token"})
    cli.workflow("first", f"nodes:\n- id: a\n  bash: until [ -e {go} ]; do sleep 0.05; done")
    cli.workflow("child", f"nodes:\n- id: a\n  bash: |\n    {USAGE}")
    cli.workflow("queued", "nodes:\n- {id: sub, workflow: child}")

    with Client(executor.address, accounting.address, token="ann-token", on_warning=print) as ann:
        ann.start("first", project=cli.project, empty=True)
        run_id = ann.start("queued", project=cli.project, empty=True).run_id
        request = pb.RecordEventsRequest(events=Script(run_id, workflow="other").take())
        answer = ann.call(lambda each: each.accounting.RecordEvents(iter([request])).read())
        assert answer.verdicts == [pb.VERDICT_INVALID]
        with Recorder(
            run_id, workflow="own", accounting=accounting.address, token="ann-token"
        ) as own:
            own.record({"input_tokens": 5, "output_tokens": 0}, model="m")
        go.touch()

        usage = wait_until(lambda: (u := ann.get(run_id).run.metadata.usage).complete and u)
        assert usage.input_tokens == 105
        spend = {row.key: row.usage.input_tokens for row in ann.spend("workflow").rows}
        assert spend == {"child": 100, "own": 5}
        (child,) = ann.list(parent_run_id=run_id)
        fork = ann.fork(run_id, "sub", wait=True)
        assert is_executors(child.run_id) and is_executors(fork.run_id)
