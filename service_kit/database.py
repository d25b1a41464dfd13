"""One service's database: SQLite or PostgreSQL, with the differences between them kept here."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import ColumnElement, Connection, Double, Table, create_engine, event, make_url
from sqlalchemy import literal_column as sql
from sqlalchemy.exc import OperationalError

from service_kit.errors import Unavailable

P = ParamSpec("P")
T = TypeVar("T")


class Database:
    """Runs short transactions on worker threads. Failures to reach it raise Unavailable."""

    def __init__(self, url: str) -> None:
        self.url = make_url(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        if not self.is_sqlite:
            self.url = self.url.set(drivername="postgresql+psycopg")
        self.engine = create_engine(self.url)
        if self.is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)
        self._threads = ThreadPoolExecutor(5, "database")

    @property
    def now(self) -> ColumnElement[float]:
        """The database's clock, in seconds since 1970."""
        if self.is_sqlite:
            return sql("((julianday('now') - 2440587.5) * 86400.0)", Double)
        return sql("extract(epoch from clock_timestamp())::float8", Double)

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
        return await self._run(False, lambda connection: work(connection, *args, **kwargs))

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a transaction, which is on disk when this returns."""
        return await self._run(True, lambda connection: work(connection, *args, **kwargs))

    def close(self) -> None:
        self._threads.shutdown()
        self.engine.dispose()

    async def _run(self, writes: bool, work: Callable[[Connection], T]) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._transact, writes, work)

    def _transact(self, writes: bool, work: Callable[[Connection], T]) -> T:
        try:
            with self.engine.begin() as connection:
                if self.is_sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(connection)
        except OperationalError as error:
            raise Unavailable(f"the database failed: {error.orig}") from error


def _configure_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None
    connection.execute("PRAGMA busy_timeout = 30000")
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
