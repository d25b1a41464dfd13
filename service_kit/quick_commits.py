"""Commits statements straight from the event loop, which never waits for a lock or a network.

Every step of a run waits for a commit, and a worker thread would add half to its time. `commit`
returns None if it has written nothing, and the statements must go to a worker thread after all.
"""

import asyncio
import select
import sqlite3
import time
from collections.abc import Sequence
from typing import Any

from service_kit.drivers import PostgresDriver, SqliteDriver, first_line
from service_kit.statements import Returned, Statement
from service_kit.write_gate import writing

# The event loop does wait for SQLite's disk. After a few commits in a row that took this long, they
# go to the thread for a time.
SLOW_DISK_SECONDS = 0.005
SLOW_COMMITS = 5
_SLOW_DISK_PAUSE_SECONDS = 5.0

# A plan that was made while the tables were small must not go on reading all of them.
_LOOK_UP_BY_INDEX = (
    "SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;"
    "SET jit = off; SET plan_cache_mode = force_generic_plan"
)


class SqliteQuickCommits:
    def __init__(self, driver: SqliteDriver) -> None:
        self._driver = driver
        self._connection: sqlite3.Connection | None = None
        self._connecting = asyncio.Lock()
        self._slow_commits = 0
        self._paused_until = 0.0

    async def commit(self, statements: Sequence[Statement]) -> list[Returned] | None:
        if time.monotonic() < self._paused_until:
            return None
        try:
            connection = self._connection or await self._connect()
            with writing(wait=False):
                return self._commit(connection, statements)
        except (sqlite3.Error, BlockingIOError):
            # Another writer has the lock, or the disk failed. The thread waits, or says why.
            return None

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    async def _connect(self) -> sqlite3.Connection:
        async with self._connecting:
            if self._connection is None:
                self._connection = await asyncio.to_thread(self._driver.connect_without_waiting)
            return self._connection

    def _commit(
        self, connection: sqlite3.Connection, statements: Sequence[Statement]
    ) -> list[Returned]:
        began = time.monotonic()
        with connection:
            # A lone execution commits itself.
            if sum(len(each.rows) for each in statements) > 1:
                connection.execute(self._driver.begin(write=True))
            results: list[Returned] = []
            for statement in statements:
                results.append([])
                for sql, parameters in statement.executions("sqlite"):
                    results[-1] += connection.execute(sql, parameters)
            if connection.in_transaction:
                # So far it may have waited for other threads, which says nothing about the disk.
                began = time.monotonic()
        ended = time.monotonic()
        self._slow_commits = self._slow_commits + 1 if ended - began > SLOW_DISK_SECONDS else 0
        if self._slow_commits >= SLOW_COMMITS:
            self._paused_until = ended + _SLOW_DISK_PAUSE_SECONDS
        return results


class PostgresQuickCommits:
    """Has a connection for each caller that commits at the same time."""

    def __init__(self, driver: PostgresDriver) -> None:
        self._driver = driver
        # Each cursor has a connection of its own.
        self._idle: list[Any] = []
        self._failovers = driver.failovers

    async def commit(self, statements: Sequence[Statement]) -> list[Returned] | None:
        cursor = None
        try:
            cursor = self._idle_cursor() or await self._connect()
            results = await self._commit(cursor, statements)
        except BaseException as error:
            if cursor is not None:
                await cursor.connection.close()
            if self._driver.is_lock_timeout(error):
                return None
            error.args = (first_line(error),)
            raise (self._driver.explain(error) or error) from None
        self._idle.append(cursor)
        return results

    def close(self) -> None:
        while self._idle:
            self._idle.pop().connection.pgconn.finish()

    def _idle_cursor(self) -> Any:
        if self._failovers != self._driver.failovers:
            self._failovers = self._driver.failovers
            self.close()
        while self._idle:
            cursor = self._idle.pop()
            # An idle connection has something to read only if the server has ended it.
            socket = select.poll()
            socket.register(cursor.connection.fileno(), select.POLLIN)
            if not socket.poll(0):
                return cursor
            cursor.connection.pgconn.finish()
        return None

    async def _connect(self) -> Any:
        connection = await self._driver.connect_async(_LOOK_UP_BY_INDEX)
        return connection.cursor()

    async def _commit(self, cursor: Any, statements: Sequence[Statement]) -> list[Returned]:
        # A lone statement commits itself, in one round trip.
        is_lone = sum(bool(each.rows) for each in statements) == 1 and not self._driver.is_pooled
        if not is_lone:
            await cursor.execute(self._driver.begin(write=True))
        results: list[Returned] = []
        for statement in statements:
            results.append([])
            for sql, parameters in statement.executions("postgresql"):
                await cursor.execute(sql, parameters)
                if cursor.rownumber is not None:
                    results[-1] = await cursor.fetchall()
        if not is_lone:
            await cursor.connection.commit()
        return results
