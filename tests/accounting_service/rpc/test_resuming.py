"""What the ledger keeps for a sender that goes on from earlier attempts."""

import pytest

from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1 import usage_pb2
from service_kit.channels import rpc_errors
from service_kit.errors import NotFound
from tests.support.ledger import Script, cents, figures

CONTINUING = {"provider": "claude", "continues_session": "s1"}


async def earlier_output(ledger, node_id):
    request = pb.ReadOutputRequest(run_id="r", node_id=node_id, earlier=True)
    with rpc_errors():
        return "".join([part.text async for part in ledger.stub.ReadOutput(request)])


async def test_a_record_has_what_its_end_says_else_what_its_start_says(ledger):
    script = Script()
    start = {"resume_state": "start", "fingerprint": "f1", **CONTINUING}
    for node in "abc":
        script.add(node, node_started=start)
    script.add("b", node_failed={})
    script.add("c", node_completed={"resume_state": "end", "fingerprint": "f2", "session_id": "s2"})
    await ledger.send(script)
    assert [(n.resume_state, n.fingerprint, n.session_id) for n in await ledger.nodes()] == [
        ("start", "f1", "s1"),
        ("start", "f1", "s1"),
        ("end", "f2", "s2"),
    ]


async def test_a_skip_does_not_hide_a_result(ledger):
    large = "x" * 300_000
    first = Script().call("large", output=large).call("medium", output="m" * 600)
    await ledger.send(first.start("failed").fail("failed").call("plain", output="p"))
    for invocation in range(2, 13):
        script = Script(invocation=invocation).add("large", node_stopped={"not_sent": True})
        for node in ("medium", "failed", "never"):
            script.add(node, node_skipped={})
        await ledger.send(script)

    records = {node.node_id: node for node in await ledger.nodes(page_size=2)}
    assert records["medium"].state == usage_pb2.NODE_STATE_SKIPPED
    assert records["medium"].earlier.output == "m" * 600
    assert records["failed"].earlier.error == "it broke"
    assert records["large"].earlier.output_bytes == len(large)
    assert await earlier_output(ledger, "large") == large
    for node in ("never", "plain"):
        assert not records[node].HasField("earlier")
        with pytest.raises(NotFound):
            await earlier_output(ledger, node)


async def test_a_continued_call_is_waste_only_as_its_continuation_is(ledger):
    async def after(script):
        await ledger.send(script)
        waste = (await ledger.ask("GetRunBreakdown", run_id="r")).waste
        completed = (await ledger.ask("GetRunUsage", run_id="r")).completed_usage
        assert figures((await ledger.ask("GetSpend")).waste.total) == figures(waste.total)
        return waste.failed.input_tokens, waste.repeated.input_tokens, completed.input_tokens

    assert await after(Script().start("a").fail("a", cents(1))) == (1, 0, 0)
    second = Script(invocation=2).add("a", node_started=CONTINUING).report("a", cents(10))
    assert await after(second) == (0, 0, 0)
    third = Script(invocation=3)
    assert await after(third) == (11, 0, 0)
    third.add("a", node_started=CONTINUING).complete("a", cents(100))
    assert await after(third) == (0, 0, 111)
    restored = Script(invocation=4).add("a", node_started={"spends_nothing": True}).complete("a")
    assert await after(restored) == (0, 0, 111)
    assert await after(Script(invocation=5).call("a", cents(1000))) == (0, 111, 1111)
    assert [call.continued for call in await ledger.calls()] == [True, True, False, False]
