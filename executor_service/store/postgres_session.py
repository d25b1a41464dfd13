"""Prepared statements on one PostgreSQL connection, from the event loop.

It uses psycopg's libpq layer, because a cursor adds a third to the time of a commit.
"""

import asyncio
import select
import time
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg import errors, pq

from service_kit.drivers import PostgresDriver

# A lone statement to a nearby server is waited for in place, but never for longer than this.
_MOMENT_MS = 1
# A plan that was made while the tables were small must not go on reading all of them.
_PLANS = "SET enable_seqscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan"


class PostgresSession:
    """After an error or a cancel it must be closed."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection
        self._libpq = connection.pgconn
        self._poll = select.poll()
        self._poll.register(self._libpq.socket, select.POLLIN)
        self._names: dict[str, bytes] = {}
        self._is_near = False

    @classmethod
    async def open(cls, driver: PostgresDriver) -> "PostgresSession":
        connection = await psycopg.AsyncConnection.connect(**driver.connect_arguments)
        await connection.execute(f"{driver.session_setup}; {_PLANS}".encode())
        return cls(connection)

    async def close(self) -> None:
        await self._connection.close()

    async def commit(self, sql: str, values: Sequence[object], *, alone: bool) -> int:
        """Run a statement as a transaction, and return how many rows it wrote.

        `alone` says that the event loop has nothing better to do meanwhile.
        """
        name = self._names.get(sql)
        if name is None:
            name = self._names[sql] = b"statement_%d" % len(self._names)
            self._libpq.send_prepare(name, sql.encode())
            await self._answer(in_place=False)
        binary = [isinstance(value, bytes) for value in values]
        raw = [value if isinstance(value, bytes) else str(value).encode() for value in values]
        began = time.perf_counter()
        self._libpq.send_query_prepared(name, raw, binary)
        rows = await self._answer(in_place=alone and self._is_near)
        self._is_near = time.perf_counter() - began < _MOMENT_MS / 1000
        return rows

    async def _answer(self, in_place: bool) -> int:
        libpq, loop, rows = self._libpq, asyncio.get_running_loop(), 0
        while libpq.flush():
            await self._ready(loop.add_writer, loop.remove_writer)
        while True:
            while libpq.is_busy():
                in_place = in_place and bool(self._poll.poll(_MOMENT_MS))
                if not in_place:
                    await self._ready(loop.add_reader, loop.remove_reader)
                libpq.consume_input()
            # The commit comes after the statement's own result, and can still fail.
            result = libpq.get_result()
            if result is None:
                return rows
            if result.status != pq.ExecStatus.COMMAND_OK:
                raise errors.error_from_result(result)
            rows = result.command_tuples or 0

    async def _ready(self, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
        socket, ready = self._libpq.socket, asyncio.Event()
        watch(socket, ready.set)
        try:
            await ready.wait()
        finally:
            unwatch(socket)
