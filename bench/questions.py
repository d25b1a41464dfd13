"""A month of spend by two keys with a filter, on a large ledger.

Sending that many events would take too long. So SQL writes the rows of the spend table that they
would have made, which is all that these questions read. A test compares the two on a small ledger.
"""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, text

from accounting_service.ledger.postings import Postings, Split
from accounting_service.ledger.runs import Origin, traits_of
from accounting_service.store import spend
from bench.ledger import MODELS, MONTH, MONTH_SECONDS, ZONES, _check, _ledger, _median_seconds, _run
from bench.timings import print_table, rounded
from runtally.reports.spend import gather_spend, spend_request
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit import bulk
from service_kit.database import Database, sqlite_url
from tests.support.postgres import Postgres

# Each filter keeps a tenth or a twentieth of the runs.
QUESTIONS = [
    (("workflow", "model"), ("label:team", "team-3"), 10),
    (("label:team", "day"), ("workflow", "flow-3"), 20),
    (("label:team", "workflow"), ("source", "recorder"), 1),
    (("day", "model"), ("source", "recorder"), 1),
    (("node", "model"), ("label:team", "team-3"), 10),
    (("node", "day"), ("workflow", "flow-3"), 20),
]
_VARIANTS = 1000
# Coprime to _VARIANTS, so that all teams and workflows are at work all the time.
_STRIDE = 379


def events(runs: int) -> Iterator[Event]:
    """Ten-node runs of 20 workflows and 10 teams, evenly over a month."""
    first, last = MONTH_SECONDS
    for number in range(runs):
        seconds = first + (last - first) * number // runs
        yield from _run(f"run-{number}", 10, seconds, number * _STRIDE % _VARIANTS)


def fill(connection: Connection, runs: int) -> None:
    """Writes what `events` would post, but for the rows that only budgets read."""
    postings, nodes = Postings(), []
    for variant in range(_VARIANTS):
        workflow, team = f"flow-{variant % 20}", f"team-{variant // 100}"
        origin = postings.name(traits_of(Origin(workflow=workflow, labels={"team": team})))
        for node in range(10):
            model = postings.name_model((MODELS[(variant + node) % 3], "", ""))
            nodes.append({"v": variant, "o": origin, "m": model, "n": f"{workflow}-step-{node}"})
    bulk.write_together(connection, spend.saving_traits(postings.traits))
    run = connection.exec_driver_sql
    run("CREATE TEMP TABLE nodes (variant bigint, origin bigint, model bigint, node text)")
    connection.execute(text("INSERT INTO nodes VALUES (:v, :o, :m, :n)"), nodes)
    run("CREATE INDEX nodes_by_variant ON nodes (variant)")
    first, last = MONTH_SECONDS
    run(
        "CREATE TEMP TABLE runs AS WITH RECURSIVE numbers(n) AS (SELECT CAST(0 AS bigint) "
        f"UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {runs}) "
        f"SELECT 'run-' || n AS id, ({first} + {last - first} * n / {runs}) / 900 AS quarter, "
        f"n * {_STRIDE} - n * {_STRIDE} / {_VARIANTS} * {_VARIANTS} AS variant FROM numbers"
    )
    run("ANALYZE runs")
    run("ANALYZE nodes")
    figures = "count(*), count(*), 40 * count(*), 4 * count(*), 180000 * count(*)" + ", 0" * 10
    for split, span, name, run_id in (
        (Split.PLAIN, 1, "", ""),
        (Split.PLAIN, 96, "", ""),
        (Split.NODE, 1, "node", "id"),
        (Split.NODE, 96, "node", ""),
        (Split.RUN, 1, "", "id"),
    ):
        columns = [f"quarter / {span} * {span}", run_id, "origin", "model", name]
        key, values = ", ".join(filter(None, columns)), ", ".join(c or "''" for c in columns)
        run(
            f"INSERT INTO accounting_spend SELECT {split.value}, {span}, {values}, 1, 0, {figures} "
            f"FROM runs JOIN nodes USING (variant) GROUP BY {key} ORDER BY {key}"
        )


async def measure(database_url: str, responses: int) -> list[list[str]]:
    """`responses` is a multiple of 10,000."""
    async with _ledger(database_url) as ledger:
        with closing(Database(database_url)) as database:
            await database.write(fill, responses // 10)
            if not database.is_sqlite:
                # As its autovacuum would have done by now.
                await database.write(lambda each: each.exec_driver_sql("ANALYZE"))

        async def seconds(
            by: tuple[str, ...], where: tuple[str, str], share: int, zone: str
        ) -> str:
            async def ask() -> None:
                request = spend_request(by, [where], time_zone=zone, **MONTH)
                _check((await gather_spend(ledger, request)).total, responses // share)

            cpu_started = time.process_time()
            median = await _median_seconds(ask, 3)
            return f"{rounded(median)} ({rounded((time.process_time() - cpu_started) / 3)})"

        return [
            [
                f"{', '.join(by)} where {'='.join(where)}",
                *[await seconds(by, where, share, zone) for zone in ZONES],
            ]
            for by, where, share in QUESTIONS
        ]


def compare(postgres: Postgres) -> None:
    print("Seconds, with this process's CPU seconds in brackets.")
    with tempfile.TemporaryDirectory() as folder:
        for name, url, responses in (
            ("SQLite", sqlite_url(Path(folder, "ledger.db")), 1_000_000),
            ("PostgreSQL", postgres.create_database(), 10_000_000),
        ):
            rows = asyncio.run(measure(url, responses))
            print_table([f"{name}, {responses:,} responses", *ZONES], rows)
