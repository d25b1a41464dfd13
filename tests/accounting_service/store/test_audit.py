import asyncio
import tracemalloc
from contextlib import closing

import pytest

from accounting_service.ledger import postings
from accounting_service.store import audit
from service_kit.database import Database
from tests.support.ledger import Script, at, cents, open_ledger

ID = "msg_0123456789"
DAMAGE = {
    "UPDATE accounting_spend SET input = input + 1 WHERE split = 0 AND span = 96": "input is",
    "DELETE FROM accounting_spend WHERE split = 3": "of a label in 2026-05-05",
    "UPDATE accounting_spend SET start = start + 960 WHERE split = 1": "of node a in 2026-05-15",
    "DELETE FROM accounting_nodes WHERE run_id = 'r'": "run r: its nodes",
    "DELETE FROM accounting_runs WHERE run_id = 'copy'": "run copy: it has events",
    "UPDATE accounting_runs SET state = (SELECT state FROM accounting_runs WHERE run_id = 'r') "
    "WHERE run_id = 'child'": "cost is $0.1, and the events give $0.05",
    "DELETE FROM accounting_trees": "the sub-runs of r",
    "DELETE FROM accounting_mentions": "the index of responses",
    "UPDATE accounting_traits SET value = 'ops' WHERE key = 'label:team'": "the wrong names",
}


def script(run_id, **origin):
    return Script(run_id, time=at("2026-05-05T12:00"), labels={"team": "docs"}, **origin)


@pytest.fixture
def database(database_url):
    with closing(Database(database_url)) as database:
        yield database


async def differences(ledger):
    return "\n".join((await ledger.ask("VerifyLedger")).audit.differences)


async def test_each_kind_of_damage_is_found_and_repaired(ledger, database):
    child = script("child", parent_run_id="r").call("a", cents(5))
    copy = script("copy").start("a", "external").complete("a", cents(10, ID))
    await ledger.send(script("r").call("a", cents(10, ID)), child, copy)
    for statement, finding in DAMAGE.items():
        await database.write(lambda connection, sql=statement: connection.exec_driver_sql(sql))
        assert finding in await differences(ledger), statement
        assert (await ledger.ask("RebuildLedger")).audit.difference_count
        assert await differences(ledger) == "", statement
        assert await ledger.spend("label:team") == {"docs": "15/0 $0.15"}
        assert await ledger.total() == "15/0 $0.15"


async def test_sums_of_a_faulty_count_are_rebuilt_while_events_arrive(ledger, monkeypatch):
    def twice(attempt, last_closed, count=postings.count):
        figure = count(attempt, last_closed)
        figure.lines = [*figure.lines] * 2
        return figure

    scripts = [script(f"run-{number}").start("a").report("a", cents(1)) for number in range(12)]
    with monkeypatch.context() as faulty:
        faulty.setattr(postings, "count", twice)
        await ledger.send(*scripts)
    monkeypatch.setattr("accounting_service.rpc.audits.RUNS_AT_ONCE", 2)

    async def go_on():
        for each in scripts:
            await ledger.send(each.complete("a", cents(3)))

    await asyncio.gather(go_on(), ledger.ask("RebuildLedger"), ledger.ask("RebuildLedger"))
    assert await differences(ledger) == ""
    assert await ledger.spend() == {"cent": "36/0 $0.36"}


async def test_two_rebuilds_do_not_both_add_what_is_lacking(ledger, database):
    await ledger.send(script("r").call("a", cents(10)))
    await database.write(lambda c: c.exec_driver_sql("DELETE FROM accounting_spend"))
    findings = await database.read(audit.examine)
    assert await database.write(audit.repair_sums, findings, 0)
    assert not await database.write(audit.repair_sums, findings, 0)
    assert await ledger.spend() == {"cent": "10/0 $0.1"}


async def test_a_recount_does_not_hold_the_outputs_in_memory(tmp_path, prices_file):
    async with open_ledger(f"sqlite:///{tmp_path}/large.db", prices_file) as ledger:
        script = Script()
        for number in range(20):
            await ledger.send(script.call(f"n{number}", cents(1), output="x" * 500_000))
        tracemalloc.start()
        try:
            audit = (await ledger.ask("VerifyLedger")).audit
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (audit.events, audit.difference_count) == (41, 0)
    assert peak_bytes < 5_000_000
