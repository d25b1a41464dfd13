import random

import pytest

from accounting_service.store.tables import EVENTS_PER_PAGE
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1.events_pb2 import Event
from tests.support.ledger import Script, at, usage


async def listed(ledger, **after):
    pages = await ledger.pages("ListEvents", run_id="r", **after)
    return [stored.event for page in pages for stored in page.events]


@pytest.mark.parametrize("seed", range(3))
async def test_each_event_is_found_however_it_was_packed(ledger, seed):
    chance, events = random.Random(seed), []
    for invocation in (1, 2):
        script = Script(invocation=invocation, time=at("2027-01-05T12:00:00"))
        for number in range(EVENTS_PER_PAGE + 3):
            output = "x" * chance.choice([1, 1, 1, 9000, 20_000])
            script.call(f"n{number}", usage(1, 1), output=output)
        events += script.events
    late = chance.sample(events, 8)
    await ledger.send(*(event for event in events if event not in late))

    verdicts = (await ledger.send(*events)).verdicts
    assert verdicts == [pb.VERDICT_STORED if e in late else pb.VERDICT_DUPLICATE for e in events]
    for index in chance.sample(range(len(events)), 12):
        event = events[index]
        after = {"after_invocation": event.invocation, "after_sequence": event.sequence}
        assert await listed(ledger, page_size=50, **after) == events[index + 1 :]
        changed = Event.FromString(event.SerializeToString())
        changed.attempt = 9
        assert (await ledger.send(changed)).verdicts == [pb.VERDICT_CONFLICT]
    assert await ledger.total() == "70/70 $0.00126"


async def test_a_listing_goes_on_past_a_thousand_packs(ledger):
    script = Script(time=at("2027-01-05T12:00:00"))
    for _ in range(1100):
        script.report("a")
    await ledger.send(*script.events[::2])
    await ledger.send(*script.events[1::2])
    assert await listed(ledger, page_size=5000) == script.events
