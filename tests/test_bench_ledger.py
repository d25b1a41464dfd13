"""The ledger's larger benchmarks still run, at small sizes. Nothing is timed."""

from contextlib import closing

from bench import intake, ledger, questions
from service_kit.database import Database


async def test_the_rows_that_sql_writes_are_those_that_events_make(tmp_path):
    def rows(connection):
        query = "SELECT * FROM accounting_spend WHERE split < 3"
        return set(map(tuple, connection.exec_driver_sql(query)))

    sent, filled = (f"sqlite:///{tmp_path}/{name}.db" for name in ("sent", "filled"))
    async with ledger._ledger(sent) as stub, ledger._ledger(filled):
        await ledger._send(stub, ledger._requests(questions.events(50)))
    with closing(Database(sent)) as first, closing(Database(filled)) as second:
        await second.write(questions.fill, 50)
        assert await second.read(rows) == await first.read(rows) != set()


async def test_intake(tmp_path):
    for workload in (*intake.WORKLOADS, "sessions"):
        assert await intake.measure(f"sqlite:///{tmp_path}/{workload}.db", workload, 80)
