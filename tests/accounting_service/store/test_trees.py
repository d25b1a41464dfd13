import asyncio
import random
import re

import pytest

from accounting_service.store import trees
from runtally_api.accounting.v1 import budgets_pb2
from tests.support.ledger import PRICES, Script, cents, open_ledger, usage


async def tokens_under(ledger, owner, asking=None):
    """What a budget that allows nothing says has been spent."""
    budget = {"run_id": owner, "limit": {"max_tokens": 0}}
    answer = await ledger.ask("CheckBudget", run_id=asking or owner, budgets=[budget])
    return int(re.search(r"([\d,]+) of 0 tokens", answer.reason)[1].replace(",", ""))


def descendants_and_self(root, parents):
    found = {root}
    while more := {run for run, parent in parents.items() if parent in found} - found:
        found |= more
    return found


@pytest.mark.parametrize("seed", range(8))
async def test_a_budget_counts_its_tree_in_any_order(ledger, database_url, prices_file, seed):
    """With cycles, parents that never arrive, and later invocations that name another parent."""
    chance, names = random.Random(seed), [f"run-{n}" for n in range(12)]
    parents, events = {}, []
    for number, name in enumerate(names):
        choices = ["", "absent", *names] if seed % 4 > 1 else names[:number] or [""]
        parents[name] = chance.choice(choices)
        first = Script(name, parent_run_id=parents[name]).start("a")
        first.report("a", usage(5, 0, "r")).complete("a", usage(4**number, 0, "r"))
        second = Script(name, 2, parent_run_id=chance.choice(choices))
        events += first.events + second.call("b", usage(2 * 4**number, 0)).events
    chance.shuffle(events)
    size = chance.choice([1, 3, 20])
    batches = [events[start : start + size] for start in range(0, len(events), size)]
    async with open_ledger(database_url, prices_file) as replica:

        async def send_singly(to, half):
            for batch in half:
                await to.send(*batch)

        other = replica if seed % 2 else ledger
        await asyncio.gather(send_singly(ledger, batches[::2]), send_singly(other, batches[1::2]))

    for root in [*names, "absent"]:
        tree = descendants_and_self(root, parents) - {"absent"}
        assert await tokens_under(ledger, root) == sum(3 * 4 ** names.index(run) for run in tree)


async def test_a_run_counts_for_its_budget_before_the_link_between_them_arrives(ledger):
    middle = Script("middle", parent_run_id="top")
    await ledger.send(Script("top").call("a", usage(1, 0)))
    await ledger.send(Script("leaf", parent_run_id="middle").call("a", usage(10, 0)))
    assert await tokens_under(ledger, "top", asking="leaf") == 11
    await ledger.send(middle.call("a", usage(100, 0)))
    assert await tokens_under(ledger, "top", asking="leaf") == 111


async def test_repricing_a_sub_run_frees_the_budget_above_it(ledger, prices_file):
    leaf = Script("leaf", parent_run_id="middle").call("a", usage(10, 0, model="new"))
    await ledger.send(Script("top"), Script("middle", parent_run_id="top"), leaf)
    check = {"run_id": "top", "budgets": [{"run_id": "top", "limit": {"max_cost_usd": "1"}}]}
    check["call"] = {"provider": "claude"}
    assert "has no price (new)" in (await ledger.ask("CheckBudget", **check)).reason

    prices_file.write_text(PRICES + "  new: {input: 1, output: 1}\n")
    await ledger.ask("Reprice")
    assert (await ledger.ask("CheckBudget", **check)).verdict == budgets_pb2.BUDGET_VERDICT_ALLOWED


async def test_siblings_that_report_to_two_replicas_all_count(ledger, database_url, prices_file):
    async def spend(to, run_id):
        script = Script(run_id, parent_run_id="top")
        for number in range(60):
            await to.send(script.call(f"n{number}", usage(1, 0)))

    async with open_ledger(database_url, prices_file) as replica:
        await asyncio.gather(spend(ledger, "left"), spend(replica, "right"))
    assert await tokens_under(ledger, "top") == 120


async def test_a_run_whose_link_arrives_during_a_check_counts_once(
    postgres_url, prices_file, monkeypatch
):
    link, *rest = Script("leaf", parent_run_id="top").call("a", cents(60)).events
    loop, read_below = asyncio.get_running_loop(), trees.below

    def read_after_the_link(*arguments):
        monkeypatch.setattr(trees, "below", read_below)
        asyncio.run_coroutine_threadsafe(ledger.send(link), loop).result()
        return read_below(*arguments)

    async with open_ledger(postgres_url, prices_file) as ledger:
        await ledger.send(Script("top"), *rest)
        monkeypatch.setattr(trees, "below", read_after_the_link)
        call = {"node_id": "b", "invocation": 1, "attempt": 1, "reserve_usd": "0.5"}
        budgets = [{"run_id": "top", "limit": {"max_cost_usd": "1"}}]
        answer = await ledger.ask("CheckBudget", run_id="leaf", budgets=budgets, call=call)
    assert "has $0.6 of $1 spent" in answer.reason
