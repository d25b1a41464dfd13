"""Appends to the outbox, checking the fence in the same transaction.

Every step waits for this, so it talks to the driver from the event loop: a worker thread and
SQLAlchemy would each cost more than the commit itself. It never blocks on a lock or a network.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from executor_service.store.outbox import Parcel
from service_kit.database import Database
from service_kit.errors import Unavailable

if TYPE_CHECKING:
    import psycopg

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
    return tuple(value for parcel, needs_lease in offers for value in (*parcel, needs_lease))


class Appender(Protocol):
    async def append(self, offers: Sequence[Offer]) -> int:
        """Commit, and return how many parcels passed the fence. Appending again is harmless."""

    async def close(self) -> None: ...


def appender_for(database: Database) -> Appender:
    return _SqliteAppender(database) if database.is_sqlite else _PostgresAppender(database)


@cache
def _sqlite_sql(count: int) -> str:
    return _append_sql(", ".join(["(?, ?, ?, ?, ?, ?)"] * count))


@cache
def _postgres_sql(count: int) -> bytes:
    row = "(%s::text, %s::int, %s::int, %s::float8, %b::bytea, %s::bool)"
    return _append_sql(", ".join([row] * count), lock="FOR SHARE").encode()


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
    def __init__(self, database: Database) -> None:
        self._database = database
        self._cursor: psycopg.AsyncCursor[Any] | None = None

    async def append(self, offers: Sequence[Offer]) -> int:
        import psycopg

        driver: Any = self._database.driver
        try:
            if self._cursor is None:
                connection = await psycopg.AsyncConnection.connect(**driver.connect_arguments)
                self._cursor = connection.cursor()
                await self._cursor.execute(driver.session_setup)
            # One statement is one transaction, so a frozen executor can hold no lock.
            await self._cursor.execute(
                _postgres_sql(len(offers)), _parameters(offers), prepare=True
            )
            return self._cursor.rowcount
        except psycopg.Error as error:
            await self.close()
            raise (driver.explain(error) or Unavailable(f"the database failed: {error}")) from None

    async def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor is not None:
            await cursor.connection.close()
