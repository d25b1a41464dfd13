"""Moves events from the spool to accounting, and keeps trying while accounting is down."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING

from runtally.client.connections import Services
from runtally.recorder.journal import CAUSE
from runtally.recorder.sending import send
from runtally.recorder.spool import Spool, Waiting
from runtally_api.accounting.v1.accounting_pb2 import ListEventsRequest
from service_kit.channels import rpc_errors
from service_kit.errors import NotFound, RuntallyError, Unavailable

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub

_RETRY_SECONDS = 0.5
_LOOKUP_SECONDS = 30
_LAST_SEQUENCE = 2**32 - 1


class Courier:
    """Delivers what the spool held when it started, and from then on the events of `writer`."""

    def __init__(
        self,
        spool: Spool,
        writer: str,
        connect: Callable[[], AbstractAsyncContextManager[Services]],
    ) -> None:
        self._spool, self._writer, self._connect = spool, writer, connect
        self._written = asyncio.Event()
        self._flushes: list[asyncio.Event] = []
        self.last_error = "accounting has not answered"
        self._task = asyncio.create_task(self._run())

    def wake(self) -> None:
        self._written.set()

    async def flush(self, timeout: float) -> bool:
        delivered = asyncio.Event()
        self._flushes.append(delivered)
        self.wake()
        with suppress(TimeoutError):
            await asyncio.wait_for(delivered.wait(), timeout)
        self._flushes.remove(delivered)
        return delivered.is_set()

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        if not self._task.cancelled():
            self._task.result()

    async def _run(self) -> None:
        while True:
            try:
                async with self._connect() as services:
                    for writer, last_sequence in await asyncio.to_thread(self._spool.backlog):
                        await self._deliver(services.accounting, writer, last_sequence)
                    await self._follow(services.accounting)
            except RuntallyError as error:
                self.last_error = str(error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, accounting: AccountingServiceAsyncStub) -> None:
        while True:
            self._written.clear()
            # A flush that is asked for from here on may concern events that are not read yet.
            flushes = list(self._flushes)
            last_sequence = await asyncio.to_thread(self._spool.last_sequence, self._writer)
            await self._deliver(accounting, self._writer, last_sequence)
            for delivered in flushes:
                delivered.set()
            await self._written.wait()

    async def _deliver(
        self, accounting: AccountingServiceAsyncStub, writer: str, last_sequence: int
    ) -> None:
        while waiting := await asyncio.to_thread(self._spool.oldest, writer):
            if waiting.events[0].sequence > last_sequence:
                return
            if waiting.events[0].sequence == 1:
                await self._claim_invocation(accounting, waiting)
                continue
            for reason in await send(accounting, waiting.events):
                warnings.warn(f"accounting refused an event: {reason}", stacklevel=1)
            await asyncio.to_thread(self._spool.remove, writer, waiting.events[-1].sequence)

    async def _claim_invocation(
        self, accounting: AccountingServiceAsyncStub, waiting: Waiting
    ) -> None:
        """A writer owns the number under which its first event is stored, and waits until then."""
        first = waiting.events[0]
        refusals = await send(accounting, [first]) if waiting.invocation else []
        if waiting.invocation and not refusals:
            await asyncio.to_thread(self._spool.remove, waiting.writer, 1)
            return
        latest = await _latest_invocation(accounting, first.run_id)
        if latest and await _began_elsewhere(accounting, first.run_id):
            # Its owner numbers the invocations itself, and its next one would collide with ours.
            await asyncio.to_thread(self._spool.make_sub_run, waiting)
            return
        if latest < waiting.invocation:
            raise Unavailable(f"accounting refused the start of run {first.run_id}: {refusals[0]}")
        await asyncio.to_thread(self._spool.renumber, waiting, latest + 1)


async def _began_elsewhere(accounting: AccountingServiceAsyncStub, run_id: str) -> bool:
    request = ListEventsRequest(run_id=run_id, page_size=1, omit_outputs=True)
    with rpc_errors():
        page = await accounting.ListEvents(request, timeout=_LOOKUP_SECONDS)
    return not page.events[0].event.invocation_started.cause.startswith(CAUSE)


async def _latest_invocation(accounting: AccountingServiceAsyncStub, run_id: str) -> int:
    """Gallops, so that a run with thousands of invocations takes a few dozen small reads."""
    request = ListEventsRequest(
        run_id=run_id, after_sequence=_LAST_SEQUENCE, page_size=1, omit_outputs=True
    )
    latest, stride = 0, 1
    with suppress(NotFound), rpc_errors():
        while stride:
            request.after_invocation = latest + stride - 1
            page = await accounting.ListEvents(request, timeout=_LOOKUP_SECONDS)
            if page.events:
                latest, stride = page.events[0].event.invocation, stride * 2
            else:
                stride //= 2
    return latest
