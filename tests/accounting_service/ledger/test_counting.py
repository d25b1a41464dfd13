"""The figure that counts for a call, seen through the service."""

import math

from runtally_api.accounting.v1 import usage_pb2
from runtally_api.accounting.v1.events_pb2 import (
    STOP_REASON_LEASE_LOST,
    STOP_REASON_TIMEOUT,
    Event,
    Usage,
)
from tests.support.ledger import Script, at, cents, figures, usage


async def test_a_resume_keeps_earlier_spend(ledger):
    first = Script().call("a", usage(40, 4), output="plan").add("b", node_failed={"not_sent": True})
    await ledger.send(first.end("failed"))
    assert await ledger.total() == "40/4 $0.00018"

    await ledger.send(Script(invocation=2).call("b", usage(60, 6)).end())
    await ledger.send(Script(invocation=3).end())
    assert await ledger.total() == "100/10 $0.00045"
    parts = await ledger.ask("GetRunBreakdown", run_id="r")
    assert {n: each.input_tokens for n, each in parts.by_invocation.items()} == {1: 40, 2: 60}


async def test_a_failed_attempt_counts_in_usage_but_not_in_completed_usage(ledger):
    await ledger.send(Script().call("a", cents(1)).start("b").fail("b", cents(2)).end("failed"))
    assert await ledger.total() == "3/0 $0.03"

    await ledger.send(Script(invocation=2).call("b", cents(4)))
    totals = await ledger.ask("GetRunUsage", run_id="r")
    assert (totals.usage.cost_usd, totals.completed_usage.cost_usd) == ("0.07", "0.05")


async def test_an_answer_that_was_asked_for_again_costs_both_times(ledger):
    await ledger.send(
        Script().start("a").fail("a", usage(100, 10)).call("a", usage(120, 12), attempt=2)
    )
    assert await ledger.total() == "220/22 $0.00099"


async def test_a_stopped_call_keeps_its_usage_as_a_lower_bound(ledger):
    script = Script(time=at("2027-01-05T10:00:00")).start("a")
    script.time = at("2027-01-05T10:00:00.400")
    script.add("a", usage_reported={"responses": [usage(1000, 250)], "session_id": "s1"})
    script.time = at("2027-01-05T10:00:01.100")
    await ledger.send(script.stop("a", "TIMEOUT").complete("a", output="too late"))

    assert await ledger.total() == ">=1000/250 >=$0.00675"
    (call,) = await ledger.calls()
    assert (call.state, call.stop_reason) == (usage_pb2.CALL_STATE_STOPPED, STOP_REASON_TIMEOUT)
    assert (call.session_id, figures(call.usage_by_model["m-5"])) == ("s1", ">=1000/250 >=$0.00675")
    until = call.usage_until_stop
    assert (until.reports, until.elapsed_ms, until.last_report_at.nanos) == (1, 1100, 4 * 10**8)
    assert [(node.state, node.output) for node in await ledger.nodes()] == [
        (usage_pb2.NODE_STATE_STOPPED, "")
    ]


async def test_a_call_cut_off_before_any_usage_is_unknown_and_not_zero(ledger):
    await ledger.send(Script().call("a", usage(40, 4)).start("b").stop("b", "CANCELLED"))
    assert await ledger.total() == ">=40/4 >=$0.00018"
    _, cut_off = await ledger.calls()
    assert cut_off.state == usage_pb2.CALL_STATE_UNCERTAIN
    assert not cut_off.HasField("usage")


async def test_a_later_report_replaces_an_earlier_one(ledger):
    script = Script().start("a")
    for output in (5, 5, 180):
        await ledger.send(script.report("a", usage(6000, output, "m", cache_read_tokens=5000)))
    await ledger.send(script.complete("a"))

    totals = (await ledger.ask("GetRunUsage", run_id="r")).usage
    assert (figures(totals), totals.cache_read_tokens) == ("6000/180 $0.0072", 5000)
    assert (await ledger.calls())[0].usage == totals
    assert (await ledger.ask("GetSpend")).total == totals
    assert not totals.HasField("cache_write_tokens")


async def test_the_responses_of_a_call_are_added_up(ledger):
    script = Script().start("a").report("a", usage(100, 10, "1")).report("a", usage(200, 20, "2"))
    await ledger.send(script.complete("a", usage(300, 30, "3")))
    assert await ledger.total() == "600/60 $0.0027"


async def test_calls_that_share_a_session_or_lack_ids_are_kept_apart(ledger):
    script = Script()
    for node, used in (("a", usage(900, 50)), ("b", usage(600, 30))):
        script.add(node, node_completed={"usage": used, "session_id": "same"})
    child = Script("child", parent_run_id="r")
    for number in (1, 2, 3):
        child.call("a", usage(10, 1), attempt=number)
    await ledger.send(script, child)
    assert figures((await ledger.ask("GetRunUsage", run_id="r")).own_usage) == "1500/80 $0.0057"
    assert await ledger.total("child") == "30/3 $0.000135"


async def test_sub_runs_count_once_in_their_parent_and_in_spend(ledger):
    parent = Script().call("own", usage(10, 2))
    parent.add("sub", node_started={"kind": "workflow", "spends_nothing": True})
    parent.add("sub", node_completed={"usage": usage(150, 15)})
    under = {"parent_run_id": "r", "parent_node_id": "sub"}
    good = Script("good", **under).call("a", usage(100, 10))
    await ledger.send(good, Script("bad", **under).start("a").fail("a", usage(50, 5)), parent)

    totals = await ledger.ask("GetRunUsage", run_id="r")
    assert (figures(totals.own_usage), figures(totals.usage)) == (
        "10/2 $0.00006",
        "160/17 $0.000735",
    )
    assert (await ledger.ask("GetSpend")).total == totals.usage
    parts = await ledger.ask("GetRunBreakdown", run_id="r")
    assert {node: each.input_tokens for node, each in parts.by_node.items()} == {
        "own": 10,
        "sub": 150,
    }


async def test_a_sub_run_counts_under_the_invocation_that_it_ran_in(ledger):
    before, after = at("2027-01-05T10:00:00"), at("2027-01-05T11:00:00")
    await ledger.send(
        Script(time=before).call("own", usage(10, 2)),
        Script("child", time=before, parent_run_id="r").start("a").fail("a", usage(40, 4)),
        Script(invocation=2, time=after),
        Script("child", 2, after, parent_run_id="r").call("a", usage(60, 6)),
    )
    assert await ledger.total() == "110/12 $0.00051"
    parts = await ledger.ask("GetRunBreakdown", run_id="r")
    assert {n: each.input_tokens for n, each in parts.by_invocation.items()} == {1: 50, 2: 60}


async def test_the_final_usage_decides_and_a_disagreement_is_shown(ledger):
    script = Script().start("a").report("a", usage(40_000, 0, "1"))
    final = usage(40_000, 0, cache_read_tokens=40_000)
    await ledger.send(script.add("a", node_completed={"usage": final}))
    (call,) = await ledger.calls()
    assert figures(call.usage) == figures(call.usage_by_model["m-5"]) == "40000/0 $0.012"
    assert "cache_read_tokens is 40000 against 0" in call.notes[0]


async def test_responses_keep_their_own_prices_only_if_the_final_usage_agrees(ledger):
    responses = [usage(150_000, 0, name, "tiered", partial=True) for name in "12"]
    for run_id, final in (("agrees", 300_000), ("differs", 310_000)):
        script = Script(run_id).start("a").report("a", *responses)
        await ledger.send(script.add("a", node_completed={"usage": usage(final, 0, "", "tiered")}))
    assert await ledger.total("agrees") == "300000/0 $0.9"
    assert await ledger.total("differs") == "310000/0 >=$0.93"


async def test_how_an_attempt_without_valid_final_usage_counts(ledger):
    seen, bad = [usage(40, 4)], usage(math.nan, 1)
    cases = [
        ("", {"node_completed": {"all_reported": True}}, "0/0 $0"),
        ("", {"node_completed": {}}, "0/0 $0"),
        ("", {"node_completed": {"responses": seen}}, ">=40/4 >=$0.00018"),
        ("", {"node_stopped": {"reason": "STOP_REASON_TIMEOUT"}}, "? $?"),
        ("claude", {"node_completed": {"all_reported": True}}, "? $?"),
        ("claude", {"node_completed": {"usage": Usage(model="m-5")}}, "? $?"),
        ("claude", {"node_failed": {"all_reported": True}}, "0/0 $0"),
        ("claude", {"node_failed": {}}, "? $?"),
        ("claude", {"node_stopped": {"reason": "STOP_REASON_BUDGET", "not_sent": True}}, "0/0 $0"),
        ("claude", {"node_failed": {"responses": seen, "not_sent": True}}, ">=40/4 >=$0.00018"),
        ("claude", {"node_completed": {"responses": seen, "usage": bad}}, ">=40/4 >=$0.00018"),
    ]
    for number, (provider, end, right) in enumerate(cases):
        await ledger.send(Script(f"r{number}").start("a", provider).add("a", **end).end())
        assert await ledger.total(f"r{number}") == right, end


async def test_a_response_that_was_cut_off_makes_a_completed_call_a_lower_bound(ledger):
    await ledger.send(Script().call("a", usage(100, 1, "1", partial=True), usage(200, 40, "2")))
    assert await ledger.total() == ">=300/41 >=$0.001515"


async def test_only_attempts_that_may_spend_are_calls(ledger):
    script = Script().add("gate", node_started={"kind": "approval", "spends_nothing": True})
    script.start("shell", "").complete("shell").add("skipped", node_skipped={"reason": "when"})
    script.add("review", node_stopped={"reason": "STOP_REASON_SUPERSEDED", "not_sent": True})
    await ledger.send(script.end("paused"))
    assert await ledger.total() == "0/0 $0"
    (call,) = await ledger.calls()
    assert (call.node_id, call.state) == ("review", usage_pb2.CALL_STATE_NOT_SENT)
    assert await ledger.spend() == {}


async def test_usage_read_again_after_a_crash_counts_once(ledger):
    dead = Script().start("a", "").report("a", usage(100, 20, "1"))
    await ledger.send(dead)
    assert (await ledger.calls())[0].state == usage_pb2.CALL_STATE_RUNNING
    assert figures((await ledger.ask("GetSpend")).waste.failed) == "0/0 $0"

    again = {"responses": [usage(100, 20, "1"), usage(100, 1, "2")], "attempt_invocation": 1}
    await ledger.send(Script(invocation=2).add("a", usage_reported=again))
    assert await ledger.total() == ">=200/21 >=$0.000915"
    # The former holder was only frozen, and saw more.
    await ledger.send(dead.report("a", usage(100, 20, "2"), usage(100, 1, "3")))

    (call,) = await ledger.calls()
    assert (call.state, call.stop_reason) == (
        usage_pb2.CALL_STATE_UNCERTAIN,
        STOP_REASON_LEASE_LOST,
    )
    assert (call.invocation, figures(call.usage)) == (1, ">=300/41 >=$0.001515")
    assert (await ledger.ask("GetSpend")).waste.failed == call.usage


async def test_usage_is_accepted_after_its_attempt_was_stopped_and_retried(ledger):
    script = Script()
    for number in range(1, 21):
        await ledger.send(script.start("a", attempt=number).stop("a", "TIMEOUT", attempt=number))
    await ledger.send(
        script.report("a", cents(1), attempt=2), script.report("a", cents(2), attempt=20)
    )
    assert await ledger.total() == ">=3/0 >=$0.03"
    assert [call.usage.input_tokens for call in await ledger.calls()] == [0, 1, *[0] * 17, 2]


async def test_the_least_that_another_orchestrator_sends(ledger):
    end = {"output": "plan", "usage": usage(40, 4, model="claude-sonnet-4-6")}
    await ledger.send(Event(run_id="r", invocation=1, sequence=1, node_id="a", node_completed=end))
    assert await ledger.total() == "40/4 $0.00018"
    (call,) = await ledger.calls()
    assert "anthropic/claude-sonnet-4-6 (USD per million: input 3," in str(call.price_by_model)


async def test_a_call_with_ten_thousand_responses_each_reported_twice(ledger):
    script = Script().start("a")
    for output in (1, 4):
        for number in range(10_000):
            script.report("a", usage(40, output, f"m{number}", partial=output == 1))
    events = script.complete("a").events
    await ledger.send_batches(events[n : n + 2000] for n in range(0, len(events), 2000))
    assert await ledger.total() == "400000/40000 $1.8"
