"""Appends to the outbox, checking the fence in the same transaction.

Every step waits for this, so it talks to the driver from the event loop: a worker thread and
SQLAlchemy would each cost more than the commit itself. It never blocks on a lock or a network.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Protocol

from executor_service.store.outbox import Parcel
from service_kit.database import Database
from service_kit.drivers import PostgresDriver
from service_kit.errors import Unavailable

if TYPE_CHECKING:
    from executor_service.store.postgres_session import PostgresSession

# A parcel, and whether it may be stored only while its invocation holds the run.
Offer = tuple[Parcel, bool]

_COLUMNS = "run_id, invocation, last_sequence, written_at, events"


def _append_sql(offers: str, lock: str = "") -> str:
    # A commit whose answer was lost is made again, perhaps after a takeover. It still stands.
    return f"""
        INSERT INTO executor_outbox ({_COLUMNS})
        WITH offer ({_COLUMNS}, needs_lease) AS (VALUES {offers})
        SELECT {_COLUMNS} FROM offer
        WHERE NOT needs_lease OR (
            SELECT run.invocation = offer.invocation AND run.status = 'running'
            FROM executor_runs AS run WHERE run.id = offer.run_id {lock}
        ) OR EXISTS (
            SELECT 1 FROM executor_outbox AS stored
            WHERE (stored.run_id, stored.invocation, stored.last_sequence)
                = (offer.run_id, offer.invocation, offer.last_sequence)
            UNION ALL SELECT 1 FROM executor_shipped AS gone
            WHERE (gone.run_id, gone.invocation) = (offer.run_id, offer.invocation)
                AND gone.last_sequence >= offer.last_sequence
        )
        ON CONFLICT (run_id, invocation, last_sequence) DO UPDATE SET events = excluded.events
    """


def _parameters(offers: Sequence[Offer]) -> tuple[object, ...]:
    return tuple([value for parcel, needs_lease in offers for value in (*parcel, needs_lease)])


class Appender(Protocol):
    async def append(self, offers: Sequence[Offer]) -> int:
        """Commit, and return how many parcels passed the fence. Appending again is harmless."""

    async def close(self) -> None: ...


def appender_for(database: Database) -> Appender:
    if isinstance(database.driver, PostgresDriver):
        return _PostgresAppender(database.driver)
    return _SqliteAppender(database)


@cache
def _sqlite_sql(count: int) -> str:
    return _append_sql(", ".join(["(?, ?, ?, ?, ?, ?)"] * count))


@cache
def _postgres_sql(count: int) -> str:
    row = "(${}::text, ${}::int, ${}::int, ${}::float8, ${}::bytea, ${}::bool)"
    return _append_sql(", ".join([row] * count).format(*range(1, 6 * count + 1)), "FOR SHARE")


class _SqliteAppender:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: sqlite3.Connection | None = None

    async def append(self, offers: Sequence[Offer]) -> int:
        statement = (_sqlite_sql(len(offers)), _parameters(offers))
        with suppress(sqlite3.Error):
            return self._impatient_connection().execute(*statement).rowcount
        # Another writer has the lock, or the disk failed: wait, or learn why, on a thread.
        return await self._database.write(lambda db: db.exec_driver_sql(*statement).rowcount)

    async def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _impatient_connection(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = self._database.driver.connect()
            self._connection.execute("PRAGMA busy_timeout = 0")
        return self._connection


class _PostgresAppender:
    def __init__(self, driver: PostgresDriver) -> None:
        self._driver = driver
        self._session: PostgresSession | None = None

    async def append(self, offers: Sequence[Offer]) -> int:
        try:
            if self._session is None:
                from executor_service.store import postgres_session

                self._session = await postgres_session.PostgresSession.open(self._driver)
            # One statement is one transaction, so a frozen executor can hold no lock.
            # Runs are locked by id, as in `apply_changes`, so that the two cannot deadlock.
            sql, values = _postgres_sql(len(offers)), _parameters(sorted(offers))
            return await self._session.commit(sql, values, alone=len(offers) == 1)
        except Exception as error:
            await self.close()
            cause = self._driver.explain(error) or Unavailable(f"the database failed: {error}")
            raise cause from None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()
