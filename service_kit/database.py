"""One service's database, SQLite or PostgreSQL: short transactions on worker threads."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, ColumnElement, Connection, Double, NullPool, Table, create_engine
from sqlalchemy import literal_column as sql
from sqlalchemy.exc import DBAPIError

from service_kit.drivers import (
    BUSY_SECONDS,
    ExclusiveConnection,
    PostgresDriver,
    driver_for,
    first_line,
)
from service_kit.quick_commits import PostgresQuickCommits, SqliteQuickCommits
from service_kit.statements import Returned, Statement, insert_in, run_in
from service_kit.write_gate import writing

P = ParamSpec("P")
T = TypeVar("T")

THREADS = 5


def sqlite_url(path: Path) -> str:
    """The URL of a file whose path may hold characters such as `?` and `%`."""
    return URL.create("sqlite", database=str(path)).render_as_string()


class Database:
    """A database that is down, full or busy raises Unavailable; a damaged one, FailedPrecondition.

    On PostgreSQL a process that has been frozen for `frozen_seconds` loses its locks.
    """

    def __init__(self, url: str, *, frozen_seconds: float = 10.0) -> None:
        self.driver = driver_for(url, frozen_seconds)
        self.url = self.driver.url
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        # Each thread keeps its connection, which costs less per transaction than a pool.
        self.engine = create_engine(
            self.url.set(query={}),
            creator=self.driver.connect,
            poolclass=NullPool,
            hide_parameters=True,
        )
        self._local = threading.local()
        self._connections: list[Connection] = []
        self._readers = ThreadPoolExecutor(THREADS, "database")
        # SQLite has one writer at a time, and others would poll for the lock.
        self._writers = ThreadPoolExecutor(1, "database") if self.is_sqlite else self._readers
        self._quick: PostgresQuickCommits | SqliteQuickCommits
        if isinstance(self.driver, PostgresDriver):
            self._quick = PostgresQuickCommits(self.driver)
        else:
            self._quick = SqliteQuickCommits(self.driver)

    @property
    def now(self) -> ColumnElement[float]:
        """The database's clock, in seconds since 1970."""
        return sql(self.driver.now, Double)

    def insert(self, table: Table) -> Any:
        """An insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return insert_in(self.url.get_backend_name())(table)

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a transaction that only reads, and sees one moment."""
        return await self._run(lambda c: work(c, *args, **kwargs), write=False)

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a transaction, which is on disk when this returns.

        After waiting long for a lock, the transaction is rolled back and `work` runs again.
        """
        return await self._run(lambda c: work(c, *args, **kwargs), write=True)

    async def commit(self, statements: Sequence[Statement]) -> list[Returned]:
        """Like `write(run_in, statements)`, but faster."""
        results = await self._quick.commit(statements)
        return await self.write(run_in, statements) if results is None else results

    def close(self) -> None:
        self._writers.shutdown()
        self._readers.shutdown()
        # The last connection to close moves SQLite's log into the database.
        with writing():
            self._quick.close()
            while self._connections:
                self._connections.pop().close()

    async def _run(self, work: Callable[[Connection], T], *, write: bool) -> T:
        threads = self._writers if write else self._readers
        return await asyncio.get_running_loop().run_in_executor(threads, self._insist, work, write)

    def _insist(self, work: Callable[[Connection], T], write: bool) -> T:
        """Whoever keeps a lock for long may be frozen, and is then ended."""
        driver, deadline = self.driver, time.monotonic() + BUSY_SECONDS
        while True:
            try:
                return self._transact(work, write)
            except DBAPIError as error:
                error.args = (first_line(error),)
                if (
                    not isinstance(driver, PostgresDriver)
                    or not driver.is_lock_timeout(error.orig)
                    or time.monotonic() > deadline
                ):
                    raise (driver.explain(error.orig) or error) from None
            self._insist(driver.end_frozen_sessions, False)

    def _transact(self, work: Callable[[Connection], T], write: bool) -> T:
        with writing() if write and self.is_sqlite else nullcontext():
            connection = self._begin(write)
            is_exclusive = isinstance(connection.connection.dbapi_connection, ExclusiveConnection)
            try:
                result = work(connection)
                connection.commit()
            except BaseException:
                self._roll_back(connection)
                raise
            finally:
                if is_exclusive:
                    connection.invalidate()
            return result

    def _begin(self, write: bool) -> Connection:
        connection: Connection | None = getattr(self._local, "connection", None)
        if connection is None:
            connection = self._local.connection = self.engine.connect()
            self._connections.append(connection)
        elif self._local.failovers != self.driver.failovers:
            connection.invalidate()
        self._local.failovers = self.driver.failovers
        for last_try in (False, True):
            connection.begin()
            try:
                # On the driver itself, which is a third of the cost.
                connection.connection.execute(self.driver.begin(write=write))
                break
            except Exception as error:
                connection.invalidate()
                connection.rollback()
                # The server may have restarted since this connection's last use.
                if last_try or self.is_sqlite:
                    raise (self.driver.explain(error) or error) from None
        return connection

    @staticmethod
    def _roll_back(connection: Connection) -> None:
        try:
            connection.rollback()
            if not connection.invalidated:
                # After a failed commit SQLAlchemy skips this, yet SQLite may still hold the lock.
                connection.connection.rollback()
        except Exception:
            connection.invalidate()
