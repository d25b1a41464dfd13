import asyncio
import math

import pytest
from sqlalchemy import text

from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.database import Database
from service_kit.errors import InvalidArgument, RuntallyError
from tests.support.ledger import Script, at, cents, figures, usage


def completed(**changes):
    fields = {"run_id": "r", "invocation": 1, "sequence": 1, "node_id": "a"}
    return Event(**fields | {"node_completed": {"usage": usage(40, 4)}} | changes)


async def test_a_duplicate_is_harmless_and_a_conflict_is_refused(ledger):
    noon, night = at("2027-01-05T12:00:00"), at("2027-01-05T23:00:00")
    offers = [
        (completed(time=noon), pb.VERDICT_STORED),
        (completed(time=noon), pb.VERDICT_DUPLICATE),
        (completed(), pb.VERDICT_DUPLICATE),
        (completed(time=night), pb.VERDICT_CONFLICT),
        (completed(time=noon, node_completed={"usage": usage(41, 4)}), pb.VERDICT_CONFLICT),
    ]
    events, verdicts = zip(*offers, strict=True)
    together, again = await ledger.send_batches([events, events[1:]])
    assert (tuple(together.verdicts), tuple(again.verdicts)) == (verdicts, verdicts[1:])
    assert [problem.index for problem in together.problems] == [3, 4]
    assert await ledger.total() == "40/4 $0.00018"


async def test_the_order_of_labels_makes_no_conflict(ledger):
    labels = [(f"key-{n}", "value") for n in range(40)]
    await ledger.send(Script(labels=dict(labels)))
    assert (await ledger.send(Script(labels=dict(labels[::-1])))).verdicts == [pb.VERDICT_DUPLICATE]


async def test_a_bad_event_never_costs_its_neighbours(ledger):
    many = {str(n): "" for n in range(65)}
    bad = {
        "payload": Event(run_id="r", invocation=1, sequence=9, node_id="a"),
        "run_id is required": completed(run_id=""),
        "numbered from 1": completed(sequence=0),
        "node_id is required": completed(node_id=""),
        "run_id holds a NUL": completed(run_id="r\0"),
        "node_id is longer": completed(node_id="é" * 513),
        "iteration is longer": completed(iteration="1" * 257),
        "as chunks": completed(node_completed={"output": "x" * (4 * 2**20 - 2**15)}),
        "64 labels": Script("other", labels=many).events[0],
        "parent_run_id": Script("other", parent_run_id="\0").events[0],
        "attempt_invocation": completed(
            node_completed=None, usage_reported={"attempt_invocation": 1}
        ),
    }
    answer = await ledger.send(completed(), *bad.values(), completed(sequence=2, node_id="b"))
    assert answer.verdicts == [
        pb.VERDICT_STORED,
        *[pb.VERDICT_INVALID] * len(bad),
        pb.VERDICT_STORED,
    ]
    for index, (words, problem) in enumerate(zip(bad, answer.problems, strict=True), 1):
        assert problem.index == index
        assert words in problem.message
    assert await ledger.total() == "80/8 $0.00036"
    assert (await ledger.send()).verdicts == []


async def test_each_report_that_is_left_out_warns_once(ledger, capfd):
    script = (
        Script("the-run")
        .start("the-node")
        .report("the-node", usage(math.nan, -1, "1"), usage(1, None, "2"))
    )
    events = script.complete("the-node", usage(40, 4, "3")).call("absent").events
    # In reverse, so that the node is built more than once.
    await ledger.send_batches([[event] for event in events[::-1]])
    await ledger.send(*events)
    warnings = capfd.readouterr().err.splitlines()
    assert len(warnings) == 2
    assert all("the-run" in line and "the-node" in line for line in warnings)
    assert "input_tokens is nan" in warnings[0]
    assert "output_tokens is missing" in warnings[1]
    assert await ledger.total("the-run") == ">=40/4 >=$0.00018"
    listed = (await ledger.ask("ListEvents", run_id="the-run")).events
    assert [len(each.left_out) for each in listed] == [0, 0, 2, 0, 0, 0]


async def test_any_text_is_kept_and_costs_no_usage(ledger):
    odd = "\0'\"\\%s?é😀" + "".join(map(chr, range(0x10000, 0x10000 + 20_000)))
    run_id, node_id, iteration = "'\"\\%s?" + odd[100:162], odd[200:456], odd[500:564]
    script = Script(run_id, workflow=odd, labels={odd: odd}, parent_node_id=odd)
    script.add(node_id, iteration=iteration, node_started={"provider": odd, "model": odd})
    responses = [usage(1, 0, f"{odd[:300]}{n}", odd[:300], cost_usd=1) for n in range(40)]
    for _ in range(2):
        await ledger.send(script.report(node_id, *responses, iteration=iteration))
    await ledger.send(script.complete(node_id, output=odd, iteration=iteration))

    assert await ledger.total(run_id) == "40/0 $40"
    assert [node.output for node in await ledger.nodes(run_id)] == [odd]
    for by in ("model", "workflow", f"label:{odd}"):
        assert await ledger.spend(by) == {odd[:256].replace("\0", "\ufffd"): "40/0 $40"}
    with pytest.raises(InvalidArgument, match="NUL"):
        await ledger.total(odd)


@pytest.mark.parametrize("time", [{"seconds": -1}, {"seconds": 2**62}, {"nanos": -5}])
async def test_an_absurd_time_gives_way_to_the_arrival(ledger, time):
    event = completed(time=time, node_completed={"usage": usage(40, 4, time=time)})
    assert len((await ledger.send(event)).problems) == 2
    assert (await ledger.send(event)).verdicts == [pb.VERDICT_DUPLICATE]
    (stored,) = (await ledger.ask("ListEvents", run_id="r")).events
    day = stored.event.time.ToDatetime().date().isoformat()
    assert (day > "2020", len(stored.left_out)) == (True, 2)
    assert await ledger.spend("day") == {day: "40/4 $0.00018"}


async def test_an_event_counts_as_seen_only_once_it_is_stored(ledger, database_url):
    def rename(connection, old, new):
        connection.execute(text(f"ALTER TABLE {old} RENAME TO {new}"))

    database = Database(database_url)
    event = completed(node_completed={"usage": usage(100, 10)})
    # The last statement of the transaction fails.
    await database.write(rename, "accounting_spend", "away")
    with pytest.raises(RuntallyError):
        await ledger.send(event)
    await database.write(rename, "away", "accounting_spend")
    database.close()

    first, second = await ledger.send_batches([[event], [event]])
    assert (first.verdicts, second.verdicts) == ([pb.VERDICT_STORED], [pb.VERDICT_DUPLICATE])
    assert await ledger.spend() == {"m-5": await ledger.total()} == {"m-5": "100/10 $0.00045"}


async def test_streams_that_share_a_commit_get_their_own_answers(ledger):
    async def stream(number):
        events = Script(f"r{number}").call("a", cents(2)).events
        answers = await ledger.send_batches([[*[Event()] * number, event] for event in events])
        right = [*[pb.VERDICT_INVALID] * number, pb.VERDICT_STORED]
        assert [answer.verdicts for answer in answers] == [right] * 3

    await asyncio.gather(*map(stream, range(50)))
    assert figures((await ledger.ask("GetSpend")).total) == "100/0 $1"
