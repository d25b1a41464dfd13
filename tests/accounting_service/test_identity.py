"""A response counts once, whichever ways it arrives and in whatever order."""

import asyncio
import random
from datetime import timedelta
from itertools import combinations

import pytest

from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.errors import FailedPrecondition, InvalidArgument, NotFound
from tests.support.ledger import Script, at, cents, figures, open_ledger, usage

NOON = at("2026-05-05T12:00")
ID = "msg_0123456789"


def second(number):
    return NOON + timedelta(seconds=number)


def observed(session_id, *responses, time=NOON, node_id="", source="claude-code", **more):
    told = {"session_id": session_id, "source": source, "responses": responses, **more}
    return Event(time=time, node_id=node_id, session_observed=told)


async def assert_verified(ledger):
    assert (await ledger.ask("VerifyLedger")).audit.differences == []


async def tokens(ledger, by, **fields):
    return {key: each.split()[0] for key, each in (await ledger.spend(by, **fields)).items()}


class World:
    """A session that a person began, a workflow's call went on with, and the person ended.

    Response N is at second 10 N, and has an input of 2**N, so a sum says which responses it has.
    The call makes 2 to 6. Claude's 4 is a compaction and its 5 is cut off; Codex's 4 is a
    subagent's. A killed call has reported only up to 3.
    """

    def __init__(self, name, agent, has_request_ids, killed):
        self.name, self.agent, self.killed = name, agent, killed
        self.is_claude, self.has_request_ids = agent == "claude-code", has_request_ids
        self.session = f"{name}-session"

    def response(self, number, response_id, late=0, **more):
        cut = self.is_claude and number == 5
        time = second(10 * number + late)
        return usage(2**number, 1 if cut else 7, response_id, time=time, partial=cut, **more)

    def ids(self, number):
        """The response's id, and its request's if there is one."""
        own = f"{'msg' if self.is_claude else 'resp'}_{self.name}-{number:08}"
        return own, [f"req_{self.name}-{number:08}"] * self.has_request_ids

    def thread(self, number):
        return f"{self.session}-child" if number == 4 and not self.is_claude else self.session

    def executor(self, sends_aliases):
        script = Script(self.name, time=second(15), cause="start").start("a")
        for number in (2, 3) if self.killed else (2, 3, 4, 5, 6):
            own, aliases = self.ids(number)
            own = f"subagent:{own}" if self.is_claude and number == 3 else own
            response = self.response(number, own, aliases=aliases * sends_aliases)
            if self.is_claude and number == 4:
                response = usage(16, 7, "remainder:m-5", remainder=True)
            elif number == 4:
                response.session_id = self.thread(number)
            script.time = second(10 * number + 3)
            script.add("a", usage_reported={"responses": [response], "session_id": self.session})
        script.time = second(65)
        (script.stop("a", "SHUTDOWN") if self.killed else script.complete("a")).end()
        return script.events

    def log(self):
        events = []
        for number in range(8):
            own, aliases = self.ids(number)
            response, more = self.response(number, own, aliases=aliases), {}
            if self.is_claude and number == 4:
                response = self.response(4, aliases[0] if aliases else "a line's uuid")
            elif self.is_claude and number == 5:
                response = usage(32, 1, "remainder:m-5:1", remainder=True, time=second(63))
                more = {"gaps": [{"id": "5", "time": second(50)}]}
            elif number == 4:
                more = {"parent_session_id": self.session}
            events.append(self.event(number, response, **more))
        return events

    def telemetry(self):
        return [
            self.event(
                number,
                self.response(number, [*self.ids(number)[1], f"hash {number}"][0], late=2),
                telemetry=True,
            )
            for number in range(8)
        ]

    def event(self, number, response, **more):
        time = second(10 * number)
        return observed(self.thread(number), response, time=time, source=self.agent, **more)


WITNESSES = [
    each for size in (1, 2, 3) for each in combinations(("executor", "log", "telemetry"), size)
]
AGENTS = [("claude-code", True), ("claude-code", False), ("codex", False)]


@pytest.mark.parametrize("seed", range(3))
async def test_a_call_seen_three_ways_counts_once_in_its_run(
    ledger, database_url, prices_file, seed
):
    chance, worlds, events = random.Random(seed), {}, []
    for witnesses in WITNESSES:
        for agent, has_request_ids in AGENTS:
            for killed in (False, True):
                world = World(f"w{len(worlds):02}", agent, has_request_ids, killed)
                worlds[world] = witnesses
                events += world.executor(chance.random() < 0.5) * ("executor" in witnesses)
                events += world.log() * ("log" in witnesses)
                events += world.telemetry() * ("telemetry" in witnesses)
    events += chance.sample(events, len(events) // 5)
    chance.shuffle(events)
    batches = [events[start : start + 40] for start in range(0, len(events), 40)]

    async def send_singly(to, some):
        for batch in some:
            assert not (await to.send(*batch)).problems

    async with open_ledger(database_url, prices_file) as replica:
        await asyncio.gather(send_singly(ledger, batches[::2]), send_singly(replica, batches[1::2]))

    rows = (await ledger.ask("GetSpend", by="run")).rows
    for world, witnesses in worlds.items():
        known = 0b11111111 if witnesses != ("executor",) else 0b1100 if world.killed else 0b1111100
        in_run = known & 0b1111100 if "executor" in witnesses else 0
        if world.killed and not world.is_claude:
            # The call was stopped before it knew of its subagent.
            in_run &= ~0b10000
        if world.killed and world.is_claude and witnesses == ("executor", "log"):
            # Only the log's remainder has the response that was cut off.
            in_run &= ~0b100000
        own = sum(row.usage.input_tokens for row in rows if row.key == world.name)
        all_rows = [row.usage for row in rows if world.name in row.key]
        case = (witnesses, vars(world))
        assert (own, sum(each.input_tokens for each in all_rows)) == (in_run, known), case
        output = 7 * known.bit_count() - 6 * (world.is_claude and bool(known & 32))
        assert sum(each.output_tokens for each in all_rows) == output, case
        is_short = world.is_claude or (world.killed and "executor" in witnesses)
        assert all(each.complete for each in all_rows) != is_short, case
    await assert_verified(ledger)


@pytest.mark.parametrize(
    ("response_id", "total"),
    [
        (ID, "10/1"),
        ("resp_68af4030592c81938ec0", "10/1"),
        ("chatcmpl-B9MBs8CjcvOU2jLn4n570S5qMJKcT", "10/1"),
        *((local, "30/3") for local in ("", "line 1", "remainder:m-5", "chatcmpl-123", "msg_1")),
    ],
)
async def test_only_a_providers_id_reaches_beyond_its_attempt(ledger, response_id, total):
    response = usage(10, 1, response_id)
    await ledger.send(Script("first", time=NOON).start("a").fail("a", response))
    retry = Script("first", 2, time=second(1)).call("a", response)
    other = Script("other", time=second(2)).add("b", node_completed={"usage": response})
    await ledger.send(other)
    await ledger.send(retry)
    assert await tokens(ledger, "model") == {"m-5": total}
    await assert_verified(ledger)


@pytest.mark.parametrize("order", [1, -1])
async def test_the_finished_figure_counts_where_the_call_was_made(ledger, order):
    many = [usage(1, 0, f"msg_{number:08}") for number in range(40)]
    call = Script(time=NOON).start("a").report("a", *many, usage(100, 1, ID, partial=True))
    recorded = Script("mine", time=second(-9)).start("a", "external")
    recorded.complete("a", usage(100, 50, ID, "cent"), many[0])
    for script in (call, recorded)[::order]:
        await ledger.send(script)
    await ledger.send(call.complete("a", usage(2, 0, many[1].response_id)))
    assert await tokens(ledger, "run") == {"r": "141/50"}
    assert await ledger.total("mine") == "0/0 $0"
    assert set((await ledger.calls())[0].price_by_model) == {"m-5", "cent"}
    responses = await tokens(ledger, "response", page_size=7)
    assert (len(responses), responses[ID]) == (41, "100/50")
    assert await tokens(ledger, "run", where=[{"key": "response", "value": ID}]) == {"r": "100/50"}
    await assert_verified(ledger)


async def test_a_log_does_not_move_a_session_from_the_user_and_project_of_its_telemetry(ledger):
    await ledger.send(observed("s", usage(100, 1, ID), user="root@laptop", project="/shop"))
    await ledger.send(observed("s", time=second(5), telemetry=True, user="ada", project="shop"))
    assert await tokens(ledger, "user") == {"ada": "100/1"}
    assert await tokens(ledger, "project") == {"shop": "100/1"}


async def test_a_session_grows_and_is_short_only_while_a_gap_is_open(ledger):
    gap = {"id": "request 2", "reason": "a request has no answer"}
    first = observed("s", usage(100, 1, ID, partial=True), gaps=[gap], project="/shop", user="ada")
    assert (await ledger.send(first, first)).verdicts == [pb.VERDICT_STORED, pb.VERDICT_DUPLICATE]
    assert await ledger.total("session:s") == ">=100/1 >=$0.000315"
    assert await tokens(ledger, "model") == {"m-5": ">=100/1"}
    assert gap["reason"] in (await ledger.calls("session:s"))[0].notes

    later = observed("s", usage(100, 10, ID), time=second(5), project="/shop/sub")
    helper = observed("s", usage(7, 0, "x"), node_id="helper", closed_gaps=[gap["id"]])
    child = observed("c", usage(1, 0, "x"), parent_session_id="s", labels={"branch": "main"})
    await ledger.send(later, helper, child)
    assert set((await ledger.send(helper, first, later)).verdicts) == {pb.VERDICT_DUPLICATE}
    assert await ledger.total("session:s") == "108/10 $0.000474"
    assert await tokens(ledger, "session") == {"s": "107/10", "c": "1/0"}
    assert await tokens(ledger, "node") == {"main": "101/10", "helper": "7/0"}
    (run,) = (await ledger.ask("ListRecordedRuns", where=[{"key": "user", "value": "ada"}])).runs
    assert (run.run_id, run.source, run.project) == ("session:s", "claude-code", "/shop")
    events = (await ledger.ask("ListEvents", run_id="session:s")).events
    assert [each.event.sequence for each in events] == [1, 2, 3]
    await assert_verified(ledger)


@pytest.mark.parametrize("order", [1, -1])
async def test_of_nested_spans_the_innermost_counts(ledger, order):
    spans = [
        usage(10, 300, ID, time=second(1), aliases=["span:outer"]),
        usage(10, 301, ID, time=second(2)),
        usage(10, 300, "span:outer", time=second(3)),
    ]
    for span in spans[::order]:
        await ledger.send(observed("s", span, source="otlp", telemetry=True))
    await ledger.send(observed("another trace", spans[1], source="otlp", telemetry=True))
    assert await tokens(ledger, "source") == {"otlp": "10/300"}


async def test_a_forks_copy_counts_once(ledger):
    await ledger.send(observed("fork", usage(10, 1, ID), usage(5, 1, "msg_of_the_fork")))
    await ledger.send(observed("original", usage(10, 1, ID)))
    assert await tokens(ledger, "source") == {"claude-code": "15/2"}
    await assert_verified(ledger)


async def test_a_session_event_that_cannot_be_merged_is_refused_alone(ledger):
    numbered, untimed = observed("s"), observed("s", time=None)
    numbered.sequence = 1
    bad = [numbered, untimed, observed(""), observed("s", source=""), observed("s", usage(1, 1))]
    answer = await ledger.send(*bad, observed("s"), Script("session:s"), Script("session:t"))
    assert answer.verdicts == [
        *[pb.VERDICT_INVALID] * len(bad),
        *(pb.VERDICT_STORED, pb.VERDICT_CONFLICT, pb.VERDICT_STORED),
    ]
    assert (await ledger.send(observed("t"))).verdicts == [pb.VERDICT_CONFLICT]


async def test_the_latest_reading_of_each_limit_is_kept(ledger):
    for session, seconds, used in (("a", 5, 20), ("b", 9, 35.5), ("c", 7, 30)):
        reading = {"name": "primary", "used_percent": used, "time": second(seconds)}
        await ledger.send(observed(session, source="codex", user="ada", limits=[reading]))
    (limit,) = (await ledger.ask("ListLimits")).limits
    assert (limit.source, limit.user, limit.reading.used_percent) == ("codex", "ada", 35.5)


async def test_a_session_is_repriced(ledger, prices_file):
    event = observed("s", usage(100, 0, ID, "new"), usage(10, 0, "x", "new"))
    await ledger.send(event, Script(time=second(9)).call("a", usage(100, 0, ID, "new")))
    prices_file.write_text("models:\n  new: {input: 10000, output: 0}\n")
    (change,) = (await ledger.ask("Reprice")).repricing.changes
    assert (change.reports, change.new_cost_usd) == (2, "1.1")
    assert await ledger.spend("run") == {"r": "100/0 $1", "session:s": "10/0 $0.1"}
    assert (await ledger.send(event)).verdicts == [pb.VERDICT_DUPLICATE]
    await assert_verified(ledger)


async def test_voiding_frees_a_budget_and_is_recorded(ledger):
    budget = {"label_key": "team", "label_value": "docs", "period": "month"}
    await ledger.ask("SetBudget", budget=budget | {"limit": {"max_cost_usd": "5"}})
    team = {"labels": {"team": "docs"}}
    typo = Script(**team).call("a", cents(200_000_000, ID))
    child = Script("child", parent_run_id="r", **team).call("a", cents(1))
    session = observed("s", cents(20, ID), cents(3, "x"))
    await ledger.send(typo, child, session)
    assert (await ledger.ask("CheckBudget", run_id="next", **team)).reason

    await ledger.ask("VoidRun", run_id="r", reason="a typo")
    assert not (await ledger.ask("CheckBudget", run_id="next", **team)).reason
    assert (await ledger.total(), await ledger.total("session:s")) == ("0/0 $0", "23/0 $0.23")
    assert (await ledger.ask("GetRunUsage", run_id="r")).voided
    (record,) = (await ledger.ask("ListVoidings")).voidings
    assert (record.reason, figures(record.usage)) == ("a typo", "200000001/0 $2000000.01")
    for fields, error in [
        ({"run_id": "r", "reason": "again"}, FailedPrecondition),
        ({"run_id": "r"}, InvalidArgument),
        ({"run_id": "absent", "reason": "x"}, NotFound),
    ]:
        with pytest.raises(error):
            await ledger.ask("VoidRun", **fields)

    # Neither the same events nor a repricing bring it back, but what is new counts.
    await ledger.ask("VoidRun", run_id="session:s", reason="not ours")
    await ledger.send(*typo.events, session, typo.call("b", cents(2)))
    await ledger.ask("Reprice")
    assert figures((await ledger.ask("GetSpend")).total) == "2/0 $0.02"
    await assert_verified(ledger)
