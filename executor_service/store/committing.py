"""Commits statements from the event loop, without ever blocking it on a lock or a network.

Every step waits for a commit, and a worker thread and SQLAlchemy would each cost more than it does.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from executor_service.store.statements import Statement, Written, run_in, written
from service_kit.database import Database
from service_kit.drivers import PostgresDriver


class Committing(Protocol):
    """One connection, for one caller at a time."""

    async def commit(self, statements: Sequence[Statement], alone: bool = False) -> list[Written]:
        """Run them as one transaction. `alone` says that the loop has nothing else to do."""

    async def close(self) -> None: ...


def committing_to(database: Database) -> Committing:
    if isinstance(database.driver, PostgresDriver):
        from executor_service.store.postgres_committing import PostgresCommitting

        return PostgresCommitting(database, database.driver)
    return _SqliteCommitting(database)


class _SqliteCommitting:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: sqlite3.Connection | None = None

    async def commit(self, statements: Sequence[Statement], alone: bool = False) -> list[Written]:
        with suppress(sqlite3.Error):
            return self._commit_at_once(statements)
        # Another writer has the lock, or the disk failed: wait, or learn why, on a thread.
        return await self._database.write(run_in, statements)

    async def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _commit_at_once(self, statements: Sequence[Statement]) -> list[Written]:
        connection = self._connection
        if connection is None:
            connection = self._connection = self._database.driver.connect()
            connection.execute("PRAGMA busy_timeout = 0")
            # Each command starts a new log, and a commit that lengthens it takes twice as long.
            connection.execute("PRAGMA wal_autocheckpoint = 256")
        results = []
        with connection:
            if len(statements) > 1:
                connection.execute(self._database.driver.begin_write)
            for statement in statements:
                cursor = connection.execute(*statement)
                returned = cursor.fetchall()
                results.append(written(cursor.rowcount, returned))
        return results
