"""Ships the outbox to accounting in the background, and empties it as events are acknowledged."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Sequence
from functools import partial
from itertools import islice

from executor_service.delivery.gathering import CROWD, gather
from executor_service.delivery.milestones import Milestones
from executor_service.delivery.patience import Outage, is_set_within
from executor_service.delivery.stream import EventStream
from executor_service.store import outbox
from executor_service.store.outbox import Parcel
from runtally_api.accounting.v1.accounting_pb2 import (
    VERDICT_DUPLICATE,
    VERDICT_STORED,
    RecordEventsRequest,
    RecordEventsResponse,
)
from service_kit.crash_points import crash_point
from service_kit.database import Database
from service_kit.errors import RuntallyError
from service_kit.logs import get_logger
from service_kit.metrics import Counter, Gauge

log = get_logger(__name__)

DEPTH = Gauge("runtally_outbox_events", "Events that accounting has not acknowledged.")
AGE = Gauge("runtally_outbox_oldest_seconds", "The age of the oldest of those events.")
REFUSED = Counter("runtally_outbox_refused_total", "Events that accounting refused.")

# Above this, no node starts until accounting has caught up.
MAX_BACKLOG_BYTES = 64 * 1024 * 1024
_REQUEST_BYTES = 1024 * 1024
_GATHER_SECONDS = 0.05
_CROWD_SECONDS = 0.02
_CROWD_PARCELS = 1000
_IDLE_STREAM_SECONDS = 2.0
_TIDY_SECONDS = 0.25
_ACCEPTED = {VERDICT_STORED, VERDICT_DUPLICATE}


class Shipper:
    """Parcels that this process wrote ship from memory; those of others are read from the table."""

    def __init__(
        self, database: Database, stream: EventStream, storage: Outage, accounting: Outage
    ) -> None:
        self._database = database
        self._stream = stream
        self._storage = storage
        self._accounting = accounting
        self._queue: deque[Parcel] = deque()
        self._backlog_bytes = 0
        self._progress = Milestones()
        self._arrived = asyncio.Event()
        self._hurry = asyncio.Event()
        self._acknowledged: set[outbox.ParcelKey] = set()
        self._untidy = asyncio.Event()
        self.has_set_aside = False
        DEPTH.track(self._depth)
        AGE.track(self._age)

    @property
    def is_full(self) -> bool:
        return self._backlog_bytes > MAX_BACKLOG_BYTES

    def push(self, parcel: Parcel) -> None:
        """Take a parcel that is in the outbox table."""
        self._queue.append(parcel)
        self._backlog_bytes += len(parcel.events)
        self._progress.added += 1
        self._arrived.set()

    def flush(self) -> Awaitable[None]:
        """Resolves when accounting has answered for all parcels pushed so far."""
        if self._queue:
            self._hurry.set()
        return self._progress.caught_up()

    async def ship_stored(self, run_id: str | None = None, min_age_seconds: float = 0) -> None:
        """Ship what the table holds, of one run or of all. Whoever wrote it may be dead."""
        before = time.time() - min_age_seconds if min_age_seconds else float("inf")
        after: outbox.ParcelKey = ("", 0, 0)
        while parcels := await self._database.read(
            outbox.waiting, run_id, before, after, _REQUEST_BYTES
        ):
            for parcel in parcels:
                self.push(parcel)
            await self.flush()
            after = parcels[-1][:3]

    async def run(self) -> None:
        while True:
            if not self._queue:
                self._arrived.clear()
                if not await is_set_within(self._arrived, _IDLE_STREAM_SECONDS):
                    await self._stream.close()
                    await self._arrived.wait()
            if not self._progress.waiters and self._backlog_bytes < _REQUEST_BYTES:
                self._hurry.clear()
                await is_set_within(self._hurry, _GATHER_SECONDS)
            await self._let_a_crowd_gather()
            await self._ship_some()

    async def _let_a_crowd_gather(self) -> None:
        """While many runs are writing, a few large requests cost far less than many small ones."""
        writing = len({parcel.run_id for parcel in islice(self._queue, 64)})

        def enough() -> bool:
            return self._progress.waiters >= writing or len(self._queue) >= _CROWD_PARCELS

        if writing >= CROWD:
            await gather(self._queue, enough, _CROWD_SECONDS)

    async def keep_tidy(self) -> None:
        while True:
            await self._untidy.wait()
            await asyncio.sleep(_TIDY_SECONDS)
            self._untidy.clear()
            await self._storage.retry_until_available(self.tidy, RuntallyError)

    async def tidy(self) -> None:
        """Delete the parcels that were acknowledged."""
        if keys := set(self._acknowledged):
            await self._database.write(outbox.remove, self._database, keys)
            crash_point("executor.ack.after_delete")
            self._acknowledged -= keys

    async def _ship_some(self) -> None:
        parcels, size = [], 0
        for parcel in self._queue:
            parcels.append(parcel)
            size += len(parcel.events)
            if size >= _REQUEST_BYTES:
                break
        request = b"".join([parcel.events for parcel in parcels])
        crash_point("executor.ship.before_send")
        # Any error, a refused token too, is waited out: the events must not be dropped.
        send = partial(self._stream.send, request)
        response = await self._accounting.retry_until_available(send, RuntallyError)
        crash_point("executor.ack.before_delete")
        if not _ACCEPTED.issuperset(response.verdicts):
            await self._set_aside(request, response)
        for parcel in parcels:
            self._queue.popleft()
            self._acknowledged.add(parcel[:3])
        self._backlog_bytes -= size
        self._untidy.set()
        self._progress.advance(len(parcels))

    async def _set_aside(self, request: bytes, response: RecordEventsResponse) -> None:
        events = RecordEventsRequest.FromString(request).events
        reasons = {problem.index: problem.message for problem in response.problems}
        refused = [
            (events[index], reasons.get(index, "refused"))
            for index, verdict in enumerate(response.verdicts)
            if verdict not in _ACCEPTED
        ]
        self.has_set_aside = True
        write = partial(self._database.write, outbox.put_aside, refused)
        await self._storage.retry_until_available(write, RuntallyError)
        REFUSED.inc(len(refused))
        for event, reason in refused:
            log.error("event_set_aside", run=event.run_id, node=event.node_id, reason=reason)

    def _snapshot(self) -> Sequence[Parcel]:
        # Scrapes come from another thread; this copy is one step under the interpreter's lock.
        return list(self._queue)

    def _depth(self) -> float:
        return sum(len(RecordEventsRequest.FromString(p.events).events) for p in self._snapshot())

    def _age(self) -> float:
        return max((time.time() - parcel.written_at for parcel in self._snapshot()), default=0)
