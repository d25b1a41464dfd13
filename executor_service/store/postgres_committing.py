"""`Committing` for PostgreSQL: prepared statements, sent together with their commit.

So a transaction is one round trip, and once it is sent, a freeze of this process keeps no lock.
It uses psycopg's libpq layer, because a cursor adds a third to the time of a commit.
"""

import asyncio
import os
import select
import time
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import errors
from psycopg.pq import ExecStatus

from executor_service.store.statements import Statement, Written, run_in
from service_kit.database import Database
from service_kit.drivers import PostgresDriver, first_line

# A lone commit to a nearby server is waited for in place, but never for longer than this.
_MOMENT_SECONDS = 0.001
# More may have to wait for the socket, and the server puts no time limit on half a pipeline.
_PIPELINE_BYTES = 48 * 1024
# A plan that was made while the tables were small must not go on reading all of them.
_PLANS = "SET enable_seqscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan"


class PostgresCommitting:
    def __init__(self, database: Database, driver: PostgresDriver) -> None:
        self._database = database
        self._driver = driver
        self._session: _Session | None = None

    async def commit(self, statements: Sequence[Statement], alone: bool = False) -> list[Written]:
        if len(statements) > 1 and _size_of(statements) > _PIPELINE_BYTES:
            return await self._database.write(run_in, statements)
        try:
            if self._session is None or self._session.was_ended():
                await self.close()
                connection = await psycopg.AsyncConnection.connect(**self._driver.connect_arguments)
                await connection.execute(f"{self._driver.session_setup}; {_PLANS}".encode())
                self._session = _Session(connection)
            return await self._session.commit(statements, alone)
        except BaseException as error:
            await self.close()
            raise (self._driver.explain(error) or error) from None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()


class _Session:
    """After an error or a cancel it must be closed."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection
        self._libpq = connection.pgconn
        self._libpq.enter_pipeline_mode()
        # Our own, because on an error libpq closes its descriptor while the loop still watches it.
        self._socket = os.dup(self._libpq.socket)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._loop = asyncio.get_running_loop()
        self._names: dict[str, bytes] = {}
        self._is_near = False
        self._is_watching = False
        self._waiter: asyncio.Future[None] | None = None

    def was_ended(self) -> bool:
        """A server that restarts says so unasked."""
        return bool(self._poll.poll(0))

    async def close(self) -> None:
        self._stop_watching()
        self._loop.remove_writer(self._socket)
        os.close(self._socket)
        await self._connection.close()

    async def commit(self, statements: Sequence[Statement], alone: bool) -> list[Written]:
        libpq, began = self._libpq, time.perf_counter()
        # Whether each result is that of a statement, rather than of preparing one.
        wanted = []
        for sql, values in statements:
            name = self._names.get(sql)
            if name is None:
                name = self._names[sql] = b"statement_%d" % len(self._names)
                libpq.send_prepare(name, _numbered(sql).encode())
                wanted.append(False)
            raw = [v if v is None or isinstance(v, bytes) else str(v).encode() for v in values]
            # Text goes in binary form too, where a NUL is refused rather than taken as its end.
            libpq.send_query_prepared(name, raw, [isinstance(v, (str, bytes)) for v in values])
            wanted.append(True)
        libpq.pipeline_sync()
        results = await self._results(began + _MOMENT_SECONDS if alone and self._is_near else 0)
        self._is_near = time.perf_counter() - began < _MOMENT_SECONDS
        return [result for result, is_wanted in zip(results, wanted, strict=True) if is_wanted]

    async def _results(self, in_place_until: float) -> list[Written]:
        libpq = self._libpq
        results: list[Written] = []
        while libpq.flush():
            self._loop.add_writer(self._socket, self._read)
            await self._next_read()
            self._loop.remove_writer(self._socket)
        while True:
            while libpq.is_busy():
                if self._answers_before(in_place_until):
                    libpq.consume_input()
                else:
                    await self._next_read()
            result = libpq.get_result()
            if result is None:
                continue
            status = result.status
            # The commit comes after the statements' own results, and can still fail.
            if status == ExecStatus.PIPELINE_SYNC:
                return results
            if status == ExecStatus.COMMAND_OK:
                results.append(Written(result.command_tuples or 0))
            elif status == ExecStatus.TUPLES_OK:
                rows = result.ntuples
                results.append(Written(rows, rows > 0 and result.get_value(0, 0) == b"t"))
            else:
                error = errors.error_from_result(result)
                error.args = (first_line(error),)
                raise error

    def _answers_before(self, deadline: float) -> bool:
        # It asks over and over, since waking from sleep would add a sixth to the commit.
        while time.perf_counter() < deadline:
            if self._poll.poll(0):
                return True
            os.sched_yield()
        return False

    def _next_read(self) -> asyncio.Future[None]:
        if not self._is_watching:
            self._is_watching = True
            self._loop.add_reader(self._socket, self._read)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _read(self) -> None:
        """The socket stays watched between commits, unless it has news that nobody waits for."""
        if self._waiter is None or self._waiter.done():
            self._stop_watching()
            return
        try:
            self._libpq.consume_input()
            self._waiter.set_result(None)
        except psycopg.Error as error:
            self._waiter.set_exception(error)

    def _stop_watching(self) -> None:
        self._is_watching = False
        self._loop.remove_reader(self._socket)


def _size_of(statements: Sequence[Statement]) -> int:
    return sum(len(v) for _, values in statements for v in values if isinstance(v, (str, bytes)))


def _numbered(sql: str) -> str:
    first, *rest = sql.split("?")
    return first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))
