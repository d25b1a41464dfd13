"""Ships an outbox to accounting in the background, and empties it as events are acknowledged."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Sequence
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from executor_service.delivery.milestones import Milestones
from executor_service.delivery.patience import Outage, is_set_within
from executor_service.delivery.stream import EventStream, refusals
from executor_service.store.outbox import EventBatch
from runtally_api.accounting.v1.accounting_pb2 import RecordEventsRequest
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.batching import Gathering
from service_kit.crash_points import crash_point
from service_kit.errors import RuntallyError

# Above this, no node starts until accounting has caught up.
MAX_BACKLOG_BYTES = 64 * 1024 * 1024
_REQUEST_BYTES = 1024 * 1024
# Events that nobody waits for are gathered for this long, so that they share a request.
_GATHER_SECONDS = 0.05
# Batches arrive only at commits, which are this far apart when many runs share each.
_GAP_SECONDS = 0.005
_IDLE_STREAM_SECONDS = 2.0
_TIDY_SECONDS = 0.25


class Outbox(Protocol):
    """Where events are kept until accounting has them: the executor's table, or a recorder's."""

    def stored(self, run_id: str | None, before: float) -> AsyncIterator[list[EventBatch]]:
        """Pages of the batches that were written before a time, of one run or of all."""

    async def remove(self, batches: Sequence[EventBatch]) -> None: ...

    async def set_aside(self, refused: Sequence[tuple[Event, str]]) -> None: ...


class Shipper:
    """Batches that this process wrote ship from memory; those of others are read from disk."""

    def __init__(
        self, outbox: Outbox, stream: EventStream, storage: Outage, accounting: Outage
    ) -> None:
        self._outbox = outbox
        self._stream = stream
        self._storage = storage
        self._accounting = accounting
        self._queue: deque[EventBatch] = deque()
        self._backlog_bytes = 0
        # The runs that have written since the last request was sent.
        self._writers: set[str] = set()
        self._progress = Milestones()
        self._arrived = asyncio.Event()
        self._hurry = asyncio.Event()
        self._gathering = Gathering(_GAP_SECONDS)
        # Without their events.
        self._acknowledged: list[EventBatch] = []
        self._tidying = asyncio.Lock()
        self._untidy = asyncio.Event()
        self.has_set_aside = False

    @property
    def is_full(self) -> bool:
        return self._backlog_bytes > MAX_BACKLOG_BYTES

    def push(self, batch: EventBatch) -> None:
        """Take a batch that is in the outbox."""
        self._queue.append(batch)
        self._writers.add(batch.run_id)
        self._backlog_bytes += len(batch.events)
        self._progress.added += 1
        self._arrived.set()
        self._gathering.note_arrival()

    def flush(self) -> Awaitable[None]:
        """Resolves when accounting has answered for all batches pushed so far."""
        if self._queue:
            self._hurry.set()
        shipped = self._progress.caught_up()
        self._gathering.note_arrival()
        return shipped

    async def ship_stored(self, run_id: str | None = None, min_age_seconds: float = 0) -> None:
        """Ship what the outbox holds, of one run or of all. Whoever wrote it may be dead."""
        before = time.time() - min_age_seconds if min_age_seconds else float("inf")
        async for page in self._outbox.stored(run_id, before):
            for batch in page:
                self.push(batch)
            await self.flush()

    async def run(self) -> None:
        while True:
            if not self._queue:
                self._arrived.clear()
                if not await is_set_within(self._arrived, _IDLE_STREAM_SECONDS):
                    await self._stream.aclose()
                    await self._arrived.wait()
            if not self._progress.waiters and self._backlog_bytes < _REQUEST_BYTES:
                self._hurry.clear()
                await is_set_within(self._hurry, _GATHER_SECONDS)
            # While many runs are writing, a few large requests cost far less than many small ones.
            self._gathering.note_batch(len(self._writers))
            await self._gathering.wait(self._has_gathered_enough)
            self._writers.clear()
            await self._ship_some()

    def _has_gathered_enough(self) -> bool:
        return self._progress.waiters >= len(self._writers) or self._backlog_bytes >= _REQUEST_BYTES

    async def keep_tidy(self) -> None:
        while True:
            await self._untidy.wait()
            await asyncio.sleep(_TIDY_SECONDS)
            self._untidy.clear()
            await self._storage.retry_until_available(self.tidy, RuntallyError)

    async def tidy(self) -> None:
        """Delete the batches that were acknowledged."""
        async with self._tidying:
            if batches := list(self._acknowledged):
                await self._outbox.remove(batches)
                crash_point("executor.ack.after_delete")
                del self._acknowledged[: len(batches)]

    # These two are called from another thread. Copying the queue is one step, which is safe.
    def waiting_events(self) -> float:
        return sum(len(RecordEventsRequest.FromString(b.events).events) for b in list(self._queue))

    def longest_wait_seconds(self) -> float:
        return max((time.time() - batch.written_at for batch in list(self._queue)), default=0)

    async def _ship_some(self) -> None:
        batches, size = [], 0
        for batch in self._queue:
            batches.append(batch)
            size += len(batch.events)
            if size >= _REQUEST_BYTES:
                break
        request = b"".join([batch.events for batch in batches])
        crash_point("executor.ship.before_send")
        # Any error, a refused token too, is waited out: the events must not be dropped.
        send = partial(self._stream.send, request)
        response = await self._accounting.retry_until_available(send, RuntallyError)
        crash_point("executor.ack.before_delete")
        if reasons := refusals(response):
            events = RecordEventsRequest.FromString(request).events
            refused = [(events[index], why) for index, why in reasons.items()]
            self.has_set_aside = True
            set_aside = partial(self._outbox.set_aside, refused)
            await self._storage.retry_until_available(set_aside, RuntallyError)
        for _ in batches:
            self._acknowledged.append(replace(self._queue.popleft(), events=b""))
        self._backlog_bytes -= size
        self._untidy.set()
        self._progress.advance(len(batches))
