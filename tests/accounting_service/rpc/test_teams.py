"""What one team's token can and cannot do to the ledger, and budgets on each value of a label."""

import pytest

from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1 import actions_pb2, budgets_pb2
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.errors import InvalidArgument, NotFound
from service_kit.run_ids import new_run_id
from tests.support.ledger import PRICES, Script, cents

RESPONSE = "msg_0123456789"


def sent_by(user, team, *items):
    """As accounting signs the events of a named token."""
    events = [e for item in items for e in (item.take() if isinstance(item, Script) else [item])]
    for event in events:
        event.sender.user, event.sender.team = user, team
    return events


def observed(*responses, session_id="s", **more):
    session = {"session_id": session_id, "source": "codex", "responses": responses, **more}
    event = Event(session_observed=session)
    event.time.GetCurrentTime()
    return event


def executed(run_id, team, user="ann"):
    return Script(run_id, source="runtally", team=team, labels={"team": team, "user": user})


async def dollars_by_team(ledger):
    assert not (await ledger.ask("VerifyLedger")).audit.differences
    return {team: text.split("$")[1] for team, text in (await ledger.spend("label:team")).items()}


async def test_a_named_sender_adds_only_to_its_own_runs_and_sessions(ledger):
    await ledger.send(executed("reds", "red").call("a", cents(5)))
    await ledger.send(*sent_by("ann", "red", Script("anns").call("a", cents(1)), observed()))
    for user, team, event, is_stored in [
        ("ann", "red", Script("reds", 2), False),
        ("bob", "red", Script("anns", 2), False),
        ("ann", "red", Script("anns", 2), True),
        ("bob", "blue", Script("child", parent_run_id="reds"), False),
        ("bob", "red", Script("child", parent_run_id="reds"), True),
        ("bob", "blue", observed(cents(1)), False),
        ("bob", "red", observed(cents(1)), False),
        ("bob", "blue", observed(session_id="sub", parent_session_id="s"), False),
        ("", "red", observed(cents(1)), True),
    ]:
        (verdict,) = (await ledger.send(*sent_by(user, team, event))).verdicts
        assert verdict == (pb.VERDICT_STORED if is_stored else pb.VERDICT_INVALID), (user, team)
    assert await dollars_by_team(ledger) == {"red": "0.07"}


async def test_a_named_sender_adds_to_an_executors_run_only_through_a_sub_run(ledger):
    run_id = new_run_id()
    (refusal,) = (await ledger.send(*sent_by("ann", "red", Script(run_id)))).problems
    assert "begin another with it as parent_run_id" in refusal.message

    own = Script("0123456789abcdef" * 2, parent_run_id=run_id).call("a", cents(1))
    await ledger.send(*sent_by("ann", "red", own), executed(run_id, "red").call("a", cents(5)))
    assert await ledger.total(run_id) == "6/0 $0.06"


async def test_no_way_of_sending_sheds_the_tokens_labels(ledger):
    without_start = Script("bare").call("a", cents(1)).take()[1:]
    relabelled = Script("other", team="blue", labels={"team": "blue"}).call("a", cents(2))
    crowded = observed(cents(4), labels={f"a{number}": "x" for number in range(64)})
    await ledger.send(*sent_by("ann", "red", *without_start, relabelled, crowded))
    assert await dollars_by_team(ledger) == {"red": "0.07"}
    assert list(await ledger.spend("label:user")) == list(await ledger.spend("user")) == ["ann"]


@pytest.mark.parametrize("team_comes_last", [False, True])
async def test_ids_borrowed_from_another_team_move_nothing(ledger, team_comes_last):
    run = executed("reds", "red").start("a").add("a", usage_reported={"session_id": "s"})
    start, *rest = run.complete("a", cents(5, RESPONSE)).take()
    borrowed = Script("blues").call("a", cents(900, RESPONSE))
    blue = sent_by("bob", "blue", borrowed, observed(cents(900, RESPONSE), cents(10, "other")))
    batches = [rest, blue, [start]] if team_comes_last else [[start, *rest], blue]
    for batch in batches:
        await ledger.send(*batch)
    assert await dollars_by_team(ledger) == {"red": "0.05", "blue": "9.1"}


async def test_a_team_cannot_lower_what_the_executor_reported_for_it(ledger):
    cheaper = Script("anns").start("a").report("a", cents(0, RESPONSE), cents(0, "other"))
    cheaper.add("a", node_completed={"usage": cents(1)})
    await ledger.send(*sent_by("ann", "red", cheaper, observed(cents(2, RESPONSE))))
    await ledger.send(executed("reds", "red").call("a", cents(500, RESPONSE)))
    assert await ledger.total("reds") == "500/0 $5"
    assert await dollars_by_team(ledger) == {"red": "5.01"}


@pytest.mark.parametrize("in_session", [False, True])
@pytest.mark.parametrize(
    ("reported", "total"),
    [
        (cents(0, RESPONSE), ">=500/0 >=$5"),
        (cents(600, RESPONSE, unbilled=True), ">=500/0 >=$5"),
        (cents(500, RESPONSE), ">=500/0 >=$5"),
        (cents(600, RESPONSE), ">=600/0 >=$6"),
    ],
    ids=["fewer tokens", "cheaper", "the same", "more"],
)
async def test_a_team_can_only_raise_a_response_that_the_executor_saw_unfinished(
    ledger, in_session, reported, total
):
    run = executed("reds", "red").start("a").add("a", usage_reported={"session_id": "s"})
    await ledger.send(run.fail("a", cents(500, RESPONSE, partial=True)))
    own = observed(reported) if in_session else Script("anns").call("a", reported)
    await ledger.send(*sent_by("ann", "red", own))
    assert await ledger.total("reds") == total
    assert await dollars_by_team(ledger) == {"red": total.split("$")[1]}


async def test_a_token_without_a_user_spends_from_no_persons_budget(ledger):
    as_bob = {"user": "bob", "labels": {"user": "bob"}}
    named, unnamed = Script("one", **as_bob), Script("two")
    events = named.call("a", cents(1)), unnamed.call("a", cents(2)), observed(cents(4), **as_bob)
    await ledger.send(*sent_by("", "red", *events))
    assert await ledger.spend("label:user") == {"red": "7/0 $0.07"}
    assert await ledger.spend("user") == {"bob": "5/0 $0.05", "": "2/0 $0.02"}


async def test_a_budget_on_an_empty_value_is_refused_since_it_would_cover_nothing(ledger):
    budget = {"label_key": "team", "period": "day", "limit": {"max_tokens": 1}}
    with pytest.raises(InvalidArgument, match="label_value"):
        await ledger.ask("SetBudget", budget=budget)


async def test_a_budget_on_a_star_gives_each_value_the_limit(ledger):
    for value, cost in [("*", "1"), ("cy", "9")]:
        budget = {"label_key": "user", "label_value": value, "period": "day"}
        await ledger.ask("SetBudget", budget=budget | {"limit": {"max_cost_usd": cost}})
    spent = {"ann": 100, "bob": 60, "cy": 200}
    await ledger.send(*(executed(u, "red", u).call("a", cents(n)) for u, n in spent.items()))

    async def verdict(user, attempt=1):
        call = {"invocation": 1, "node_id": "b", "attempt": attempt, "reserve_usd": "0.3"}
        answer = await ledger.ask("CheckBudget", run_id=user, labels={"user": user}, call=call)
        return budgets_pb2.BudgetVerdict.Name(answer.verdict).removeprefix("BUDGET_VERDICT_")

    verdicts = [await verdict(user) for user in ("ann", "bob", "cy", "dee")]
    assert verdicts == ["REFUSED", "ALLOWED", "ALLOWED", "ALLOWED"]
    assert await verdict("bob", attempt=2) == "WAIT"
    listed = [
        (each.budget.label_value, each.for_each, each.spent.cost_usd, each.reserved_usd)
        for page in await ledger.pages("ListBudgets", page_size=1)
        for each in page.budgets
    ]
    assert listed == [
        ("*", False, "", "0"),
        ("ann", True, "1", "0"),
        ("bob", True, "0.6", "0.3"),
        ("cy", False, "2", "0.3"),
    ]


async def test_each_change_is_recorded_once_and_a_refusal_or_dry_run_is_not(ledger, prices_file):
    await ledger.send(Script().call("a", cents(1)))
    prices_file.write_text(PRICES.replace("10000", "20000"))
    for reason, dry_run in [("dry", True), ("doubled", False), ("no change", False)]:
        await ledger.ask("Reprice", reason=reason, dry_run=dry_run)
    budget = {"label_key": "team", "label_value": "red", "period": "day"}
    await ledger.ask("SetBudget", budget=budget | {"limit": {"max_cost_usd": "5"}})
    await ledger.ask("DeleteBudget", **budget)
    with pytest.raises(NotFound):
        await ledger.ask("DeleteBudget", **budget)
    listed = await ledger.stub.ListActions(actions_pb2.ListActionsRequest())
    assert [f"{each.kind} {each.detail}" for each in listed.actions] == [
        "delete_budget team=red per day",
        "set_budget team=red per day: max_cost_usd=5",
        "reprice no change",
        "reprice doubled",
    ]
