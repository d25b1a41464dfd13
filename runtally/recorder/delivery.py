"""Has the executor's shipper deliver the spool, once each writer has an invocation number."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import TYPE_CHECKING

import grpc
from msgspec.structs import replace

from executor_service.delivery.patience import Outage, is_set_within
from executor_service.delivery.shipper import Shipper
from executor_service.delivery.stream import EventStream
from executor_service.store.outbox import EventBatch
from runtally.client.events import send
from runtally.recorder.journal import CAUSE
from runtally.recorder.spool import Filing, Spool, Waiting
from runtally_api.accounting.v1.accounting_pb2 import ListEventsRequest
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.background import in_background
from service_kit.channels import rpc_errors
from service_kit.errors import NotFound, RuntallyError, Unavailable
from service_kit.run_ids import is_executors

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub

_LOOKUP_SECONDS = 30
_LAST_SEQUENCE = 2**32 - 1


class Courier:
    """Delivers what the spool held when it started, and from then on the events of `writer`."""

    def __init__(
        self,
        spool: Spool,
        writer: str,
        connect: Callable[[], AbstractAsyncContextManager[grpc.aio.Channel]],
    ) -> None:
        self._spool, self._writer, self._connect = spool, writer, connect
        self._written = asyncio.Event()
        self._flushes: list[asyncio.Event] = []
        self._outage = Outage("delivery", quiet=True)
        self._task = asyncio.create_task(
            self._outage.retry_until_available(self._run, RuntallyError)
        )

    @property
    def last_error(self) -> str:
        return self._outage.reason or "accounting has not answered"

    def wake(self) -> None:
        self._written.set()

    async def flush(self, timeout: float) -> bool:
        delivered = asyncio.Event()
        self._flushes.append(delivered)
        self.wake()
        await is_set_within(delivered, timeout)
        self._flushes.remove(delivered)
        return delivered.is_set()

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        if not self._task.cancelled():
            self._task.result()

    async def _run(self) -> None:
        async with self._connect() as channel, aclosing(EventStream(channel)) as stream:
            outbox = _SpoolOutbox(self._spool, AccountingServiceStub(channel))
            shipper = Shipper(outbox, stream, self._outage, self._outage)
            async with in_background(shipper.run):
                writers = await asyncio.to_thread(self._spool.backlog)
                while True:
                    self._written.clear()
                    # A flush that is asked for from here on may concern events not read yet.
                    flushes = list(self._flushes)
                    for writer in dict.fromkeys([*writers, self._writer]):
                        await shipper.ship_stored(writer)
                        await shipper.tidy()
                    writers = []
                    for delivered in flushes:
                        delivered.set()
                    await self._written.wait()


class _SpoolOutbox:
    """The spool as a shipper uses it. Its batches go by the id of their writer, not of a run."""

    def __init__(self, spool: Spool, accounting: AccountingServiceAsyncStub) -> None:
        self._spool, self._accounting = spool, accounting

    async def stored(self, run_id: str | None, before: float) -> AsyncIterator[list[EventBatch]]:
        writer, after = run_id or "", 0
        # A writer that is alive may never stop adding events.
        last_sequence = await asyncio.to_thread(self._spool.last_sequence, writer)
        while after < last_sequence:
            waiting = await asyncio.to_thread(self._spool.oldest, writer, after)
            if waiting is None:
                return
            if waiting.events[0].sequence == 1:
                await self._claim_invocation(waiting)
            else:
                yield [replace(EventBatch.of(waiting.events), run_id=writer)]
                after = waiting.events[-1].sequence

    async def remove(self, batches: Sequence[EventBatch]) -> None:
        for batch in batches:
            await asyncio.to_thread(self._spool.remove, batch.run_id, batch.last_sequence)

    async def set_aside(self, refused: Sequence[tuple[Event, str]]) -> None:
        for _, reason in refused:
            warnings.warn(f"accounting refused an event: {reason}", stacklevel=1)

    async def _claim_invocation(self, waiting: Waiting) -> None:
        """A writer owns the number under which its first event is stored, and waits until then."""
        first, accounting = waiting.events[0], self._accounting
        refusals = await send(accounting, [first]) if waiting.invocation else []
        if waiting.invocation and not refusals:
            await asyncio.to_thread(self._spool.remove, waiting.writer, 1)
            return
        latest = await _latest_invocation(accounting, first.run_id)
        if is_executors(first.run_id) or (
            latest and await _began_elsewhere(accounting, first.run_id)
        ):
            # Its owner numbers the invocations itself, and its next one would collide with ours.
            await asyncio.to_thread(self._spool.move, waiting, Filing.SUB_RUN)
            return
        if latest < waiting.invocation:
            refusal = f"accounting refused the start of run {first.run_id}: {refusals[0]}"
            if waiting.filing is Filing.OWN_RUN:
                raise Unavailable(refusal)
            # The id may be another team's. The usage must not hold up the rest of the spool.
            warnings.warn(f"{refusal}; it is recorded under a new id", stacklevel=1)
            await asyncio.to_thread(self._spool.move, waiting, Filing.OWN_RUN)
            return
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
