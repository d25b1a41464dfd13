from datetime import timedelta

import pytest

from service_kit.errors import FailedPrecondition, InvalidArgument
from tests.support.ledger import PRICES, Script, at, cents, figures, open_ledger, usage


async def test_what_has_no_price_is_named_and_its_tokens_are_exact(ledger):
    script = Script().call("a", cents(50)).call("b", usage(1000, 100, model="m-5-mini"))
    await ledger.send(script.call("c", usage(7, 0, model="no-cache-rates", cache_read_tokens=7)))
    assert await ledger.total() == "1057/100 >=$0.5"
    names = ["m-5-mini", "no-cache-rates: cache_read"]
    assert (await ledger.ask("GetSpend")).unpriced == names
    assert (await ledger.ask("GetRunBreakdown", run_id="r")).unpriced == names
    assert (await ledger.calls())[1].notes == ["no price for m-5-mini"]
    assert list((await ledger.spend()).items())[:2] == [
        ("cent", "50/0 $0.5"),
        ("m-5-mini", "1000/100 $?"),
    ]


async def test_each_response_falls_on_its_own_local_day(ledger):
    # Clocks went forward in New York on the 14th, which had 23 hours.
    times = ["14T04:59:59", "14T05:00:00", "15T03:59:59", "15T04:00:00"]
    responses = [cents(10**n, str(n), time=at(f"2027-03-{time}")) for n, time in enumerate(times)]
    await ledger.send(Script().call("a", *responses))
    zone = {"time_zone": "America/New_York"}
    assert list((await ledger.spend("day", **zone)).items()) == [
        ("2027-03-13", "1/0 $0.01"),
        ("2027-03-14", "110/0 $1.1"),
        ("2027-03-15", "1000/0 $10"),
    ]
    assert await ledger.spend(since="2027-03-14", until="2027-03-14", **zone) == {
        "cent": "110/0 $1.1"
    }
    assert await ledger.spend("day", until="2027-03-14") == {"2027-03-14": "11/0 $0.11"}
    assert await ledger.spend(since="0001-01-01", until="9999-12-31", **zone) == {
        "cent": "1111/0 $11.11"
    }
    assert figures((await ledger.ask("GetSpend", since="9999-12-31")).total) == "0/0 $0"


async def test_a_wrong_request_says_what_is_wrong(ledger):
    for fields, words in [
        ({"by": "colour"}, "use model"),
        ({"by": "label:"}, "use model"),
        ({"since": "Monday"}, "YYYY-MM-DD"),
        ({"since": "2027-02-01", "until": "2027-01-01"}, "is after"),
        *(
            ({"time_zone": zone}, "IANA")
            for zone in ("Mars/Olympus", "Asia", "../x", "\0", "x" * 999)
        ),
    ]:
        with pytest.raises(InvalidArgument, match=words):
            await ledger.ask("GetSpend", **fields)


async def test_history_changes_only_by_an_explicit_repricing(ledger, prices_file):
    monday = Script(time=at("2027-01-04T09:00:00"), labels={"team": "red"}).start("a")
    monday.report("a", usage(5, 0, "1", "new")).complete("a", usage(10**6, 0, "1", "new"))
    sunday = Script("sunday", time=at("2027-01-03T09:00:00")).call("a", usage(9, 0, model="new"))
    await ledger.send(monday.call("b", usage(0, 0), output="kept"), sunday)
    prices_file.write_text(f"{PRICES}  new: {{from: 2027-01-04, input: 3}}\n")

    trial = (await ledger.ask("Reprice", dry_run=True)).repricing
    assert await ledger.total() == "1000000/0 >=$0"
    assert not (await ledger.ask("ListRepricings")).repricings

    done = (await ledger.ask("Reprice", reason="the contract came")).repricing
    (change,) = done.changes
    assert trial.changes == done.changes
    assert (change.model, change.reports, change.new_cost_usd) == ("new", 1, "3")
    assert not change.HasField("old_cost_usd")
    assert change.price == "prices.yaml: new from 2027-01-04 (USD per million: input 3)"
    assert (await ledger.calls())[0].price_by_model == {"new": change.price}
    assert await ledger.total() == "1000000/0 $3"
    assert await ledger.spend("label:team") == {"red": "1000000/0 $3", "": "9/0 $?"}
    assert not (await ledger.ask("GetSpend", since="2027-01-04")).unpriced
    assert await ledger.output("b") == "kept"

    assert not (await ledger.ask("Reprice")).repricing.changes
    assert (await ledger.ask("ListRepricings")).repricings == [done]


async def test_a_repricing_keeps_to_its_window_and_model(ledger, prices_file):
    january, february = at("2027-01-31T12:00:00"), at("2027-02-01T12:00:00")
    scripts = [Script(f"r{n}", time=january).call("a", cents(1)) for n in range(120)]
    long_call = Script(time=january).call("a", *(cents(1, str(n)) for n in range(80)))
    long_call.call("b", usage(10**6, 0)).call("c", cents(1, time=february))
    await ledger.send(*scripts, long_call)
    await ledger.ask("PruneOutputs", run_ids=["r"])
    prices_file.write_text("models: {cent: {input: 20000}, m-5: {input: 0}}")

    (change,) = (await ledger.ask("Reprice", until="2027-01-31", model="cent")).repricing.changes
    assert (change.reports, change.old_cost_usd, change.new_cost_usd) == (200, "2", "4")
    assert await ledger.spend() == {"cent": "201/0 $4.01", "m-5": "1000000/0 $3"}
    # A response that was priced again is replaced at its new cost.
    await ledger.send(long_call.report("a", cents(0, "7")))
    assert await ledger.total() == "1000080/0 $4.59"

    await ledger.ask("Reprice", reason="the rest")
    pages = await ledger.pages("ListRepricings", page_size=1)
    assert [page.repricings[0].request.reason for page in pages] == ["the rest", ""]
    prices_file.write_text("models: [")
    with pytest.raises(FailedPrecondition, match=r"prices\.yaml:1"):
        await ledger.ask("Reprice")


async def keyed(ledger, *by, where=(), **fields):
    filters = [{"key": key, "value": value} for key, value in where]
    pages = await ledger.pages("GetSpend", group_by=by, where=filters, **fields)
    return [(*row.keys, row.usage.input_tokens) for page in pages for row in page.rows]


async def test_days_can_be_named_from_today(database_url, prices_file):
    # A Wednesday, a few days after the clocks went forward in Paris.
    now = at("2026-04-01T22:30")
    async with open_ledger(
        database_url, prices_file, clock=lambda: int(now.timestamp()) * 10**6
    ) as ledger:
        script = Script()
        for days in range(12):
            script.time = now - timedelta(days=days)
            script.call(f"n{days}", cents(2**days))
        await ledger.send(script)
        for since, until, days in [
            ("today", "", [0]),
            ("Yesterday", "yesterday", [1]),
            ("7d", "", range(7)),
            ("1w", "2026-03", range(1, 7)),
            ("week", "", range(3)),
            ("month", "month", [0]),
            ("last-week", "Last week", range(3, 10)),
            ("last-month", "last-month", range(1, 12)),
            ("10d", "1w", range(7, 10)),
        ]:
            rows = await keyed(ledger, "source", since=since, until=until)
            assert rows == [("recorder", sum(2**day for day in days))], since
        paris = {"time_zone": "Europe/Paris"}
        weeks = [("2026-03-16", 3072), ("2026-03-23", 1008), ("2026-03-30", 15)]
        assert await keyed(ledger, "week", **paris) == weeks
        assert await keyed(ledger, "week", where=[("week", "last-week")], **paris) == weeks[1:2]
        two_days = [("day", "2026-03-28"), ("day", "today"), ("day", "2026-04-02")]
        assert await keyed(ledger, "month", where=two_days, **paris) == [
            ("2026-03", 16),
            ("2026-04", 1),
        ]
        for bad in (
            {"since": "0d"},
            {"since": "9999999w"},
            {"where": [("colour", "red")]},
            {"where": [("day", "")]},
            {"where": [("run", "\0")]},
        ):
            with pytest.raises(InvalidArgument):
                await keyed(ledger, "day", **bad)


async def test_nodes_of_one_name_stay_apart_and_sub_runs_can_join_their_top_run(ledger):
    await ledger.send(
        Script("leaf", workflow="lint", parent_run_id="middle").call("a", cents(1)),
        Script("middle", workflow="test", parent_run_id="top").call("b", cents(2)),
        Script("top", workflow="ship", project="/shop").call("a", cents(4)),
        Script("alone", workflow="lint").call("a", cents(8)),
    )
    assert await keyed(ledger, "node") == [("a (lint)", 9), ("a (ship)", 4), ("b", 2)]
    bar = (await ledger.ask("GetSpend", by="node")).rows[0]
    selects = [(each.key, each.value) for each in bar.where]
    assert await keyed(ledger, "run", where=selects) == [("alone", 8), ("leaf", 1)]
    assert await keyed(ledger, "project", where=[("project", "")]) == [("", 11)]

    whole = {"include_sub_runs": True}
    assert await keyed(ledger, "workflow", **whole) == [("lint", 8), ("ship", 7)]
    assert await keyed(ledger, "run", where=[("workflow", "ship")], **whole) == [("top", 7)]
    assert await keyed(ledger, "node", where=[("run", "top")], **whole) == [("a", 5), ("b", 2)]
    assert await keyed(ledger, "provider", where=[("run", "top")]) == [("claude", 4)]


async def test_the_dearest_runs_come_page_by_page_under_the_total_of_all(ledger):
    costs = {"a": 3, "B": 3, "c": 3, "large": 5000, "top": 1, "small": 2}
    await ledger.send(
        *(Script(run_id).call("n", cents(cost)) for run_id, cost in costs.items()),
        Script("child", parent_run_id="top").call("n", cents(3)),
        Script("orphan", parent_run_id="lost").call("other", cents(6)),
    )
    alone = [("large", 5000), ("orphan", 6), ("B", 3), ("a", 3), ("c", 3), ("child", 3)]
    assert await keyed(ledger, "run", page_size=1) == [*alone, ("small", 2), ("top", 1)]
    joined = [("large", 5000), ("top", 4), ("B", 3), ("a", 3), ("c", 3), ("small", 2)]
    of_node = {"where": [("node", "n")], "include_sub_runs": True, "page_size": 1}
    assert await keyed(ledger, "run", **of_node) == joined
    first = await ledger.ask("GetSpend", by="run", page_size=1, include_sub_runs=True)
    assert figures(first.total) == "5021/0 $50.21"
