import pytest

from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1 import usage_pb2
from service_kit.errors import InvalidArgument, NotFound
from tests.support.ledger import Script, usage

MIB = 2**20


def chunked(script, node_id, *parts):
    for part in parts[:-1]:
        script.add(node_id, output_chunk={"text": part})
    end = {"output": parts[-1], "output_chunks": len(parts) - 1, "usage": usage(40, 4)}
    return script.add(node_id, node_completed=end)


async def test_each_node_has_its_latest_attempt(ledger):
    first = Script().call("a", output="old").start("b").fail("b")
    first.call("loop", output="one", iteration="1").add("skipped", node_skipped={"reason": "when"})
    first.add("loop", iteration="2", node_started={"fingerprint": "f"})
    first.add("loop", iteration="2", usage_reported={"session_id": "s"})
    end = {"output": "{}", "structured": True, "fingerprint": "g"}
    await ledger.send(Script(invocation=2).add("a", node_completed=end), first)

    def record(node_id, state, invocation=1, **fields):
        state = f"NODE_STATE_{state}"
        return usage_pb2.NodeRecord(node_id=node_id, state=state, invocation=invocation, **fields)

    assert await ledger.nodes(page_size=2) == [
        record("a", "COMPLETED", 2, **end),
        record("b", "FAILED", error="it broke"),
        record("loop", "COMPLETED", iteration="1", output="one"),
        record("loop", "STARTED", iteration="2", fingerprint="f", session_id="s"),
        record("skipped", "SKIPPED", error="when"),
    ]
    with pytest.raises(NotFound, match="has not completed"):
        await ledger.output("b")
    with pytest.raises(InvalidArgument, match="page_token"):
        await ledger.ask("GetResumeSnapshot", run_id="r", page_token="made up")


async def test_a_run_with_100_mb_of_outputs(ledger):
    script = Script()
    inline = {f"n{n:03}": f"{n:04}" * (MIB // 16) for n in range(200)}
    for node_id, output in inline.items():
        script.complete(node_id, usage(40, 4), output=output)
    parts = [f"é{n:02}" * (MIB // 4) for n in range(50)]
    events = chunked(script, "z", *parts).events
    await ledger.send_batches(events[n : n + 3] for n in range(0, len(events), 3))

    pages = await ledger.pages("GetResumeSnapshot", run_id="r")
    *small, large = (node for page in pages for node in page.nodes)
    assert pages[0].usage.input_tokens == 201 * 40
    assert {node.node_id: node.output for node in small} == inline
    assert (large.output, large.output_bytes) == ("", 50 * MIB)
    assert await ledger.output("z") == "".join(parts)

    first_events = await ledger.ask("ListEvents", run_id="r")
    assert max(page.ByteSize() for page in [*pages, first_events]) <= 3 * MIB + 1024
    assert len((await ledger.ask("ListEvents", run_id="r", omit_outputs=True)).events) == len(
        events
    )
    assert (await ledger.ask("PruneOutputs", run_ids=["r"])).freed_bytes == 100 * MIB


async def test_an_output_that_lacks_a_chunk_is_not_restored(ledger):
    events = chunked(Script(), "a", "one ", "two ", "three").events
    await ledger.send(*events[:1], *events[2:])
    assert [(n.state, n.output) for n in await ledger.nodes()] == [
        (usage_pb2.NODE_STATE_STARTED, "")
    ]
    with pytest.raises(NotFound, match="not recorded"):
        await ledger.output("a")

    await ledger.send(events[1])
    assert [node.output for node in await ledger.nodes()] == ["one two three"]


async def test_pruning_removes_outputs_and_keeps_usage(ledger):
    script = chunked(Script().call("a", usage(60, 6), output="secret"), "b", "secret", "")
    await ledger.send(script, Script("kept").call("a", usage(0, 0), output="kept"))
    calls, spend = await ledger.calls(), await ledger.spend("node")

    assert (await ledger.ask("PruneOutputs", run_ids=["r", "unknown"])).freed_bytes == 12
    assert (await ledger.ask("PruneOutputs", run_ids=["r"])).freed_bytes == 0
    assert set((await ledger.send(*script.events)).verdicts) == {pb.VERDICT_DUPLICATE}
    script.events[2].node_completed.output = "other"
    assert (await ledger.send(script.events[2])).verdicts == [pb.VERDICT_CONFLICT]

    assert await ledger.total() == "100/10 $0.00045"
    assert (await ledger.calls(), await ledger.spend("node")) == (calls, spend)
    assert [(node.output, node.output_pruned) for node in await ledger.nodes()] == [("", True)] * 2
    assert "secret" not in str(await ledger.ask("ListEvents", run_id="r"))
    assert await ledger.output("a", "kept") == "kept"
    with pytest.raises(NotFound, match="pruned"):
        await ledger.output("a")
    with pytest.raises(NotFound):
        await ledger.total("unknown")
