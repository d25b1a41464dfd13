import asyncio
from types import SimpleNamespace

import pytest

from runtally_api.accounting.v1.budgets_pb2 import BudgetVerdict
from service_kit.errors import InvalidArgument, NotFound
from tests.support.ledger import Script, at, cents, open_ledger, usage

RED = {"team": "red"}


@pytest.fixture
def clock():
    return SimpleNamespace(now=at("2027-07-31T12:00:00"))


@pytest.fixture
async def ledger(database_url, prices_file, clock):
    def now():
        return int(clock.now.timestamp() * 10**6)

    async with open_ledger(database_url, prices_file, clock=now) as ledger:
        yield ledger


def planned(node_id, reserve_usd=None, **more):
    return {"invocation": 1, "node_id": node_id, "attempt": 1, "reserve_usd": reserve_usd, **more}


def dollars(amount, run_id="r"):
    return [{"run_id": run_id, "limit": {"max_cost_usd": amount}}]


async def verdict(ledger, run_id="r", **fields):
    answer = await ledger.ask("CheckBudget", run_id=run_id, **fields)
    return BudgetVerdict.Name(answer.verdict).removeprefix("BUDGET_VERDICT_")


async def set_budget(ledger, period="month", time_zone="", **limit):
    budget = {"label_key": "team", "label_value": "red", "period": period, "time_zone": time_zone}
    await ledger.ask("SetBudget", budget=budget | {"limit": limit})


async def reserved(ledger):
    return (await ledger.ask("ListBudgets")).budgets[0].reserved_usd


@pytest.mark.parametrize("standing", [False, True])
async def test_calls_that_start_together_on_two_replicas_share_what_is_left(
    database_url, prices_file, standing
):
    async with (
        open_ledger(database_url, prices_file) as one,
        open_ledger(database_url, prices_file) as two,
    ):
        await set_budget(one, max_cost_usd="1.50")
        await one.send(Script(labels=RED).call("earlier", cents(50)))
        under = {"labels": RED} if standing else {"budgets": dollars("1.50")}

        async def ask_for_all():
            calls = [planned(f"n{n}", "0.30") for n in range(10)]
            asks = [verdict((one, two)[n % 2], call=call, **under) for n, call in enumerate(calls)]
            return await asyncio.gather(*asks)

        first = await ask_for_all()
        assert sorted(first) == ["ALLOWED"] * 3 + ["WAIT"] * 7
        assert await ask_for_all() == first


async def test_a_batch_answers_each_check_and_reserves_nothing(ledger):
    await ledger.send(Script().call("a", cents(30)))
    checks = [{"run_id": "r", "budgets": dollars(amount)} for amount in ("0.31", "0.30", "1")]
    answers = (await ledger.ask("BatchCheckBudget", requests=checks)).responses
    assert [bool(answer.reason) for answer in answers] == [False, True, False]
    assert list(answers) == [await ledger.ask("CheckBudget", **check) for check in checks]
    for refused in ([checks[0] | {"call": planned("b", "0.01")}], checks * 34):
        with pytest.raises(InvalidArgument):
            await ledger.ask("BatchCheckBudget", requests=refused)


async def test_a_resume_or_sub_run_gets_no_fresh_allowance(ledger):
    await ledger.send(Script().call("a", cents(30)).end("failed"), Script(invocation=2))
    child = Script("child", parent_run_id="r").start("b").report("b", cents(19))
    await ledger.send(child)
    under = dollars("9", "child") + dollars("0.50")
    assert await verdict(ledger, "child", budgets=under) == "ALLOWED"

    await ledger.send(child.report("b", cents(20)))
    answer = await ledger.ask("CheckBudget", run_id="child", budgets=under)
    assert (answer.limited, answer.budget_run_id) == (True, "r")
    assert "the budget of run r is used up: $0.5 of $0.5; resume" in answer.reason
    assert await verdict(ledger, budgets=dollars("0.50"), call=planned("c")) == "REFUSED"
    assert await verdict(ledger, budgets=dollars("0.51"), call=planned("c")) == "ALLOWED"


async def test_a_budget_sees_every_generation_of_sub_runs(ledger):
    parents = {
        "kid": "r",
        "other": "r",
        "grandchild": "kid",
        "youngest": "grandchild",
        "r": "youngest",
    }
    for run_id, parent in [*parents.items(), ("stranger", "")]:
        events = Script(run_id, parent_run_id=parent).call("a", cents(10)).events
        await ledger.send_batches([events[1:], events[:1]])
    assert await verdict(ledger, budgets=dollars("0.50")) == "REFUSED"
    assert await verdict(ledger, budgets=dollars("0.51")) == "ALLOWED"
    assert await verdict(ledger, "stranger", budgets=dollars("0.51")) == "REFUSED"


async def test_what_a_call_does_not_spend_is_given_back(ledger):
    await set_budget(ledger, max_cost_usd="10")
    script = Script(labels=RED)
    for number in range(20):
        call = planned(f"n{number}", "1")
        assert await verdict(ledger, budgets=dollars("10"), labels=RED, call=call) == "ALLOWED"
        await ledger.send(script.call(f"n{number}", cents(10)))
    (status,) = (await ledger.ask("ListBudgets")).budgets
    assert (status.spent.cost_usd, status.reserved_usd) == ("2", "0")


async def test_a_reservation_lasts_until_its_attempt_or_invocation_is_over(ledger, clock):
    await set_budget(ledger, max_cost_usd="5")
    for run_id in "abcd":
        assert await verdict(ledger, run_id, labels=RED, call=planned("n", "1")) == "ALLOWED"
    assert await reserved(ledger) == "4"

    stopped = Script("a", labels=RED).start("n").report("n", cents(25))
    steps = [stopped.take(), stopped.stop("n", "BUDGET").take(), Script("b").end().take()]
    for events, left in zip([*steps, Script("c", 2).take()], ["3.75", "3", "2", "1"], strict=True):
        await ledger.send(*events)
        assert await reserved(ledger) == left

    assert await verdict(ledger, "e", labels=RED, call=planned("n", "4")) == "WAIT"
    assert await verdict(ledger, "e", labels=RED, call=planned("n", "4.76")) == "REFUSED"
    clock.now = at("2027-08-01T12:00:01")
    assert await verdict(ledger, "e", labels=RED, call=planned("n", "5")) == "ALLOWED"
    assert await verdict(ledger, "f", labels=RED, call=planned("n")) == "WAIT"
    assert await verdict(ledger, "e", labels=RED) == "ALLOWED"


async def test_a_monthly_budget_reopens_at_local_midnight(ledger, clock):
    await set_budget(ledger, "month", "Asia/Tokyo", max_cost_usd="100")
    await ledger.send(Script(labels=RED).call("a", cents(10_000)))
    clock.now = at("2027-07-31T23:59:59+09:00")
    answer = await ledger.ask("CheckBudget", run_id="other", labels=RED)
    assert "the monthly budget of label team=red is used up: $100 of $100" in answer.reason
    assert not (await ledger.ask("CheckBudget", run_id="other", labels={"team": "blue"})).limited
    clock.now = at("2027-08-01T00:00:00+09:00")
    assert await verdict(ledger, "other", labels=RED) == "ALLOWED"


async def test_a_token_budget_counts_input_and_output_and_needs_no_price(ledger):
    await ledger.send(Script(labels=RED).call("a", usage(40, 4, model="m-5-mini")))
    for max_tokens, right in ((45, "ALLOWED"), (44, "REFUSED"), (0, "REFUSED")):
        await set_budget(ledger, "day", max_tokens=max_tokens)
        of_run = [{"run_id": "r", "limit": {"max_tokens": max_tokens}}]
        call = planned("b", model="m-5-mini")
        assert await verdict(ledger, budgets=of_run, call=call) == right
        assert await verdict(ledger, labels=RED, call=call) == right


async def test_a_dollar_budget_never_takes_unknown_cost_for_zero(ledger):
    for provider, model, right in [
        ("claude", "m-5", "ALLOWED"),
        ("claude", "", "ALLOWED"),
        ("claude", "sonnet", "ALLOWED"),
        ("claude", "m-5-mini", "REFUSED"),
        ("openai", "llama", "REFUSED"),
    ]:
        call = planned("a", provider=provider, model=model)
        assert await verdict(ledger, budgets=dollars("1"), call=call) == right
        assert await verdict(ledger, call=call | {"reserve_usd": "1"}) == right
        assert await verdict(ledger, call=call) == "ALLOWED"

    await ledger.send(Script().start("a").report("a", usage(40, 4, model="m-5-mini")))
    answer = await ledger.ask("CheckBudget", run_id="r", budgets=dollars("1"))
    assert "has no price" in answer.reason
    assert "m-5-mini" in answer.reason


@pytest.mark.parametrize("standing", [False, True])
async def test_only_the_calls_without_a_price_are_stopped_and_refused(ledger, standing):
    await set_budget(ledger, max_cost_usd="5000")
    under = {"labels": RED} if standing else {"budgets": dollars("5000")}
    script = Script(labels=RED).add("odd", node_started={"provider": "claude", "model": "odd"})
    script.report("odd", usage(1, 1, model="m-5-mini")).start("fine").report("fine", cents(20))
    mate = Script("mate", labels=RED, parent_run_id="r").start("a").report("a", cents(10))
    await ledger.send(script, mate)
    answer = await ledger.ask("CheckBudget", run_id="r", **under)
    assert (answer.verdict, answer.only_this_call) == (BudgetVerdict.BUDGET_VERDICT_REFUSED, True)
    assert [(call.node_id, call.attempt) for call in answer.unpriced_calls] == [("odd", 1)]
    assert await verdict(ledger, "mate", **under) == "ALLOWED"

    script.stop("odd", "BUDGET").start("script", provider="")
    await ledger.send(script.complete("script", usage(1, 1, model="m-5-mini")))
    assert await verdict(ledger, **under) == "ALLOWED"
    for call, right in [
        (planned("b", provider="claude", model="sonnet"), "ALLOWED"),
        (planned("b", provider="claude", model="odd"), "REFUSED"),
        (planned("b"), "ALLOWED"),
        (planned("script"), "REFUSED"),
    ]:
        assert await verdict(ledger, call=call, **under) == right


async def test_refusing_one_call_is_told_apart_from_a_limit_that_is_reached(ledger):
    await ledger.send(Script().start("a").report("a", cents(30)))
    for limit, call, only_this_call in [
        ("1", planned("b", "0.80"), True),
        ("1", planned("b", model="m-5-mini"), True),
        ("0.30", planned("b", "0.80", model="m-5-mini"), False),
    ]:
        answer = await ledger.ask("CheckBudget", run_id="r", budgets=dollars(limit), call=call)
        assert answer.verdict == BudgetVerdict.BUDGET_VERDICT_REFUSED
        assert answer.only_this_call == only_this_call


async def test_a_sub_runs_own_budget_is_raised_in_its_workflow(ledger):
    await ledger.send(Script(), Script("child", parent_run_id="r").call("a", cents(30)))
    answer = await ledger.ask("CheckBudget", run_id="child", budgets=dollars("0.30", "child"))
    assert "--reload" in answer.reason and "--max-cost" not in answer.reason


async def test_running_calls_are_held_to_their_own_caps(ledger):
    script = Script().report("at", cents(10)).report("over", cents(11))
    await ledger.send(script.report("unpriced", usage(1, 1, model="m-5-mini")))
    running = [planned(node_id, "0.10") for node_id in ("at", "over", "not-here-yet", "unpriced")]
    answer = await ledger.ask("CheckBudget", run_id="r", running=running)
    assert (answer.over_cap, answer.limited, answer.reason) == ([1, 3], False, "")


async def test_standing_budgets_are_set_listed_and_removed(ledger):
    await set_budget(ledger, "month", max_cost_usd="1")
    await set_budget(ledger, "month", max_cost_usd="2.50")
    await set_budget(ledger, "day", max_tokens=2**63 - 1)
    pages = await ledger.pages("ListBudgets", page_size=1)
    limits = [page.budgets[0].budget.limit for page in pages]
    assert [(limit.max_cost_usd, limit.max_tokens) for limit in limits] == [
        ("", 2**63 - 1),
        ("2.5", 0),
    ]

    key = {"label_key": "team", "label_value": "red", "period": "day"}
    await ledger.ask("DeleteBudget", **key)
    with pytest.raises(NotFound):
        await ledger.ask("DeleteBudget", **key)
    for wrong, words in [
        ({"period": "week", "max_tokens": 1}, "day or month"),
        ({"time_zone": "Tokyo", "max_tokens": 1}, "IANA"),
        ({"max_cost_usd": "NaN"}, "max_cost_usd"),
        ({"max_cost_usd": "-1"}, "max_cost_usd"),
        ({"max_tokens": -1}, "negative"),
        ({}, "needs"),
    ]:
        with pytest.raises(InvalidArgument, match=words):
            await set_budget(ledger, **wrong)
