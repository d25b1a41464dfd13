from tests.support.ledger import Script, at, figures, usage


async def test_events_are_listed_in_order_from_any_point(ledger):
    first = Script()
    for number in range(600):
        first.call(f"n{number}", usage(40, 4))
    second = Script(invocation=2).end()
    await ledger.send(second, first)

    async def positions(**fields):
        pages = await ledger.pages("ListEvents", run_id="r", **fields)
        return [(e.event.invocation, e.event.sequence) for page in pages for e in page.events]

    right = [(event.invocation, event.sequence) for event in first.events + second.events]
    assert await positions() == await positions(page_size=5000) == right
    assert await positions(after_invocation=1, after_sequence=1200, page_size=1) == right[-3:]
    assert await positions(after_invocation=2, after_sequence=2) == []


async def test_calls_are_listed_oldest_first_across_sub_runs(ledger):
    parent, child = Script(), Script("child", parent_run_id="r")
    for minute in range(30):
        script = child if minute % 3 else parent
        script.time = at(f"2027-01-05T10:{minute:02}:00")
        script.call("zy"[minute % 2], usage(minute, 0), attempt=minute + 1)
    await ledger.send(parent, child)
    calls = await ledger.calls(page_size=4)
    assert [call.usage.input_tokens for call in calls] == list(range(30))
    assert [call.repeated for call in calls].count(False) == 4


async def test_recorded_runs_are_listed_newest_first_and_filtered(ledger):
    scripts = [
        Script(f"run-{n:03}", time=at(f"2027-01-{n // 10 + 1:02}T00:00:00"), workflow=f"w{n % 2}")
        for n in range(200)
    ]
    old = at("2026-01-01T00:00:00")
    parent = Script("p%", time=old, labels={"team": "red"}).call("a", usage(40, 4)).end("failed")
    await ledger.send(
        *scripts, parent, Script("kid", time=old, parent_run_id="p%").call("a", usage(60, 6))
    )

    async def listed(**fields):
        pages = await ledger.pages("ListRecordedRuns", **fields)
        return [run.run_id for page in pages for run in page.runs]

    newest = [script.run_id for script in scripts[::-1]]
    assert await listed(page_size=33) == [*newest, "p%"]
    assert await listed(include_sub_runs=True) == [*newest, "p%", "kid"]
    assert (await listed(status="failed"), await listed(parent_run_id="p%")) == (["p%"], ["kid"])
    assert await listed(workflow="w1") == newest[::2]
    assert await listed(run_id_prefix="p%") == await listed(label_key="team") == ["p%"]
    assert await listed(label_key="team", label_value="blue") == []
    (run,) = (await ledger.ask("ListRecordedRuns", label_key="team", label_value="red")).runs
    assert (run.status, figures(run.usage)) == ("failed", "100/10 $0.00045")


async def test_a_batch_gives_each_run_the_totals_of_its_own_tree(ledger):
    parent, child = Script("p").call("a", usage(10, 2)), Script("c", parent_run_id="p")
    await ledger.send(parent, child.call("a", usage(40, 4)))
    lost = {"run_id": "c", "expected": [{"run_id": "c", "invocation": 1, "last_sequence": 9}]}
    requests = [{"run_id": "c"}, {"run_id": "p"}, lost]
    batch = await ledger.ask("BatchGetRunUsage", requests=requests)
    assert [each.usage.input_tokens for each in batch.responses] == [40, 50, 40]
    assert list(batch.responses) == [await ledger.ask("GetRunUsage", **each) for each in requests]


async def test_other_fees_leave_tokens_exact_and_the_cost_a_lower_bound(ledger):
    await ledger.send(Script().call("a", usage(40, 4, "r"), usage(0, 0, "fee", other_fees=True)))
    total = (await ledger.ask("GetRunUsage", run_id="r")).usage
    assert (total.input_tokens, total.cost_usd) == (40, "0.00018")
    assert (total.complete, total.cost_complete) == (True, False)
