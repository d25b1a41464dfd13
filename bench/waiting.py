"""What waiting runs cost an idle served executor, and how soon it wakes one that is due."""

import asyncio
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

import psutil
from sqlalchemy import Connection, select

from bench.features import require
from bench.served import IDLE_SECONDS, _files
from bench.timings import median_and_spread, print_table
from executor_service.store.tables import runs
from runtally.client import AsyncClient, Client, status_name
from runtally.home_files import default_database_url
from runtally.reports.gather import gather_events
from service_kit.database import Database
from tests.support.cli import TOKEN, Cli
from tests.support.models import scrubbed_environment
from tests.support.postgres import Postgres

WAITING_RUNS = 10_000
_WAKES = 20
_A_DAY_MS = 86_400_000
_TITLES = (
    "Idle with no runs, % of a core",
    f"Idle with {WAITING_RUNS:,} waiting runs, % of a core",
    "Among them, from a run's time to its next invocation, s",
)


def compare(postgres: Postgres, rounds: int) -> None:
    columns = [_measure(url, rounds) for url in (None, postgres.create_database())]
    print_table(["A served executor", "SQLite", "PostgreSQL"], zip(_TITLES, *columns, strict=True))


def _measure(database_url: str | None, rounds: int) -> list[str]:
    with (
        tempfile.TemporaryDirectory() as name,
        Cli(Path(name), scrubbed_environment(Path(name), "")) as cli,
    ):
        accounting, executor = cli.serve(db=database_url)
        process = psutil.Process(executor.process.popen.pid)
        with Client(executor.address, accounting.address, token=TOKEN) as client:
            empty = _idle_percent(process, rounds)
            _store_waiting_runs(client, database_url or default_database_url(cli.home, "executor"))
            return [empty, _idle_percent(process, rounds), client.call(_wake_delays)]


def _idle_percent(process: psutil.Process, rounds: int) -> str:
    """CPU time over wall time, so that other work on the machine matters little."""
    process.cpu_percent(1)
    return median_and_spread([process.cpu_percent(IDLE_SECONDS) for _ in range(rounds)])


def _store_waiting_runs(client: Client, database_url: str) -> None:
    """One is started, and its row is copied. Starting them all would take minutes."""
    files = _files([{"id": "a", "wait": {"duration_ms": _A_DAY_MS}}])
    require(client.start(files, wait=True, empty=True).pause.reason == "wait", "it does not wait")

    def copy(connection: Connection) -> None:
        columns = [column for column in runs.c if column.key not in ("number", "idempotency_key")]
        row = dict(
            zip((c.key for c in columns), connection.execute(select(*columns)).one(), strict=True)
        )
        ids = [uuid.uuid4().hex for _ in range(WAITING_RUNS - 1)]
        connection.execute(runs.insert(), [row | {"id": id_, "root_id": id_} for id_ in ids])

    with closing(Database(database_url)) as database:
        client.call(lambda _: database.write(copy))
    require(len(client.list(status="paused", limit=10**6)) == WAITING_RUNS, "runs are missing")


async def _wake_delays(client: AsyncClient) -> str:
    async def delay(duration_ms: int) -> float:
        files = _files([{"id": "a", "wait": {"duration_ms": duration_ms}}])
        paused = await client.start(files, wait=True, empty=True)
        due_at = paused.pause.until.ToMilliseconds() / 1000
        await asyncio.sleep(due_at + 1 - time.time())
        ended = await client.wait(paused.run_id, through_waits=True)
        require(status_name(ended) == "completed", "a due run did not complete")
        events = await gather_events(client.accounting, paused.run_id)
        woken = next(event for event in events if event.invocation == 2)
        return woken.time.ToMilliseconds() / 1000 - due_at

    # Their times are spread, so that they fall on every part of the executor's rhythm.
    return median_and_spread(await asyncio.gather(*[delay(3000 + 370 * n) for n in range(_WAKES)]))
