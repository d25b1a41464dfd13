from runtally_api.accounting.v1.events_pb2 import Event
from tests.support.ledger import Script, cents, figures


async def test_events_that_a_restore_lost_are_found_and_leave_a_gap(ledger):
    await ledger.send(Script().call("a", cents(2)), Script("whole").call("a", cents(1)))
    acknowledged = [
        {"run_id": run_id, "invocation": 1, "last_sequence": last}
        for run_id, last in [("r", 4), ("whole", 3), ("gone", 5)]
    ]
    lost = (await ledger.ask("FindLostEvents", acknowledged=acknowledged)).lost
    assert [(each.run_id, each.last_sequence) for each in lost] == [("r", 4), ("gone", 5)]

    await ledger.send(
        Event(run_id="r", invocation=1, sequence=4, event_lost={}),
        Event(run_id="gone", invocation=1, sequence=5, event_lost={}),
    )
    assert not (await ledger.ask("FindLostEvents", acknowledged=acknowledged)).lost
    passed = [{"run_id": "gone", "invocation": 1, "last_sequence": 2}]
    assert len((await ledger.ask("FindLostEvents", acknowledged=passed)).lost) == 1
    assert (await ledger.ask("GetRunUsage", run_id="r")).missing_events == 1
    assert (await ledger.ask("GetRunUsage", run_id="gone")).missing_events == 5
    assert await ledger.total("whole") == "1/0 $0.01"
    assert figures((await ledger.ask("GetSpend")).total) == ">=3/0 >=$0.03"
