"""Missing events, trees of runs, and extreme figures."""

import pytest

from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.errors import NotFound
from tests.support.ledger import Script, figures, usage

LARGEST = 2**32 - 1


def expect(run_id, last_sequence, invocation=1):
    return {"run_id": run_id, "invocation": invocation, "last_sequence": last_sequence}


async def test_a_gap_marks_every_view_until_it_is_filled(ledger):
    events = Script(workflow="w").call("a", usage(40, 4)).call("b", usage(60, 6)).events
    await ledger.send(*events[:1], *events[3:])
    totals = await ledger.ask("GetRunUsage", run_id="r")
    assert (totals.missing_events, figures(totals.completed_usage)) == (2, ">=60/6 >=$0.00027")
    assert await ledger.spend("workflow") == {"w": ">=60/6 >=$0.00027"}
    assert not (await ledger.ask("GetRunBreakdown", run_id="r")).by_node["b"].complete
    assert [figures(call.usage) for call in await ledger.calls()] == [">=60/6 >=$0.00027"]

    await ledger.send(*events[1:3])
    assert all(call.usage.complete for call in await ledger.calls())
    assert await ledger.total() == "100/10 $0.00045"
    assert await ledger.spend() == {"m-5": "100/10 $0.00045"}


async def test_events_that_the_sender_remembers_and_the_ledger_lacks(ledger):
    with pytest.raises(NotFound):
        await ledger.total()
    assert await ledger.total(expected=[expect("r", 3)]) == "? $?"

    await ledger.send(Script().call("a", usage(40, 4)))
    for expected, missing in [
        ([expect("r", 3)], 0),
        ([expect("r", 5)], 2),
        ([expect("r", 3), expect("r", 4, invocation=2)], 4),
        ([expect("r", 3), expect("lost-child", 7)], 7),
    ]:
        snapshot = await ledger.ask("GetResumeSnapshot", run_id="r", expected=expected)
        assert (snapshot.missing_events, snapshot.usage.complete) == (missing, not missing)


async def test_an_invocation_that_left_no_trace_is_missing(ledger):
    await ledger.send(Script(invocation=2).call("a", usage(40, 4)))
    assert await ledger.total() == ">=40/4 >=$0.00018"
    assert await ledger.total(expected=[expect("r", 0)]) == "40/4 $0.00018"


async def test_the_largest_numbers_are_stored_and_listed(ledger):
    numbers = {"invocation": LARGEST, "sequence": LARGEST, "attempt": LARGEST}
    await ledger.send(
        Event(run_id="r", node_id="a", node_completed={"usage": usage(40, 4)}, **numbers)
    )
    numbers["sequence"] -= 1
    await ledger.send(Event(run_id="r", node_id="a", node_started={}, **numbers))
    totals = await ledger.ask("GetRunUsage", run_id="r")
    assert (totals.missing_events, figures(totals.usage)) == (LARGEST, ">=40/4 >=$0.00018")
    assert len(await ledger.pages("ListEvents", run_id="r", page_size=1)) == 2
    assert (await ledger.calls())[0].attempt == LARGEST


async def test_runs_that_are_their_own_ancestors_count_once(ledger):
    for run_id, parent in (("a", "b"), ("b", "c"), ("c", "a"), ("self", "self")):
        await ledger.send(Script(run_id, parent_run_id=parent).call("n", usage(40, 4)))
    assert await ledger.total("a") == "120/12 $0.00054"
    assert await ledger.total("self") == "40/4 $0.00018"
    parts = await ledger.ask("GetRunBreakdown", run_id="a")
    assert sum(each.input_tokens for each in parts.by_node.values()) == 120
    listed = (await ledger.ask("ListRecordedRuns", include_sub_runs=True)).runs
    assert sorted(run.usage.input_tokens for run in listed) == [40, 120, 120, 120]


async def test_sums_past_64_bits_are_lower_bounds_with_an_exact_cost(ledger):
    script = Script().start("a")
    for batch in range(3):
        await ledger.send(
            script.report("a", *(usage(2**53, 0, f"{batch}.{n}") for n in range(400)))
        )
    await ledger.send(script.complete("a"))
    millionths = str(1200 * 2**53 * 3)
    right = f">={2**63 - 1}/0 >=${millionths[:-6]}.{millionths[-6:].rstrip('0')}"
    assert await ledger.total() == right
    assert await ledger.spend() == {"m-5": right}

    await ledger.send(
        script.report("a", *(usage(1, 0, f"{b}.{n}") for b in range(3) for n in range(400)))
    )
    assert await ledger.spend() == {"m-5": "1200/0 $0.0036"}
