"""One service's database, SQLite or PostgreSQL: short transactions on worker threads."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, ColumnElement, Connection, Double, NullPool, Table, create_engine
from sqlalchemy import literal_column as sql
from sqlalchemy.exc import DBAPIError

from service_kit.drivers import driver_for, first_line

P = ParamSpec("P")
T = TypeVar("T")

THREADS = 5


def sqlite_url(path: Path) -> str:
    """The URL of a file whose path may hold characters such as `?` and `%`."""
    return URL.create("sqlite", database=str(path)).render_as_string()


class Database:
    """A database that is down, full or busy raises Unavailable; a damaged one, FailedPrecondition.

    PostgreSQL ends a transaction that is idle for `frozen_seconds`, so that a frozen process holds
    no lock for longer. `driver` serves code that needs a raw connection of its own.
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

    @property
    def now(self) -> ColumnElement[float]:
        """The database's clock, in seconds since 1970."""
        return sql(self.driver.now, Double)

    def insert(self, table: Table) -> Any:
        """An insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
        if self.is_sqlite:
            from sqlalchemy.dialects import sqlite

            return sqlite.insert(table)
        from sqlalchemy.dialects import postgresql

        return postgresql.insert(table)

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a transaction that only reads, and sees one moment."""
        return await self._run(
            self._readers, self.driver.begin_read, lambda c: work(c, *args, **kwargs)
        )

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a transaction, which is on disk when this returns."""
        return await self._run(
            self._writers, self.driver.begin_write, lambda c: work(c, *args, **kwargs)
        )

    def close(self) -> None:
        self._writers.shutdown()
        self._readers.shutdown()
        while self._connections:
            self._connections.pop().close()

    async def _run(
        self, threads: ThreadPoolExecutor, begin: str, work: Callable[[Connection], T]
    ) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(threads, self._transact, begin, work)

    def _transact(self, begin: str, work: Callable[[Connection], T]) -> T:
        try:
            connection = self._begin(begin)
            try:
                result = work(connection)
                connection.commit()
            except BaseException:
                self._roll_back(connection)
                raise
            return result
        except DBAPIError as error:
            error.args = (first_line(error),)
            raise (self.driver.explain(error.orig) or error) from None

    def _begin(self, begin: str) -> Connection:
        connection: Connection | None = getattr(self._local, "connection", None)
        if connection is None:
            connection = self._local.connection = self.engine.connect()
            self._connections.append(connection)
        for last_try in (False, True):
            connection.begin()
            try:
                # On the driver itself, which is a third of the cost.
                connection.connection.execute(begin)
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
