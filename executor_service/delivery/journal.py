"""An invocation's events on their way to disk. Those of all runs share each commit."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence, Sized
from functools import partial

from executor_service.delivery.gathering import Lull
from executor_service.delivery.milestones import Milestones
from executor_service.delivery.patience import Outage
from executor_service.delivery.shipper import Shipper
from executor_service.store.appending import Appender, Offer
from executor_service.store.outbox import Parcel
from runtally_api.accounting.v1.accounting_pb2 import RecordEventsRequest
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.crash_points import crash_point
from service_kit.errors import RuntallyError

_PARCEL_BYTES = 512 * 1024
_COMMIT_BYTES = 2 * 1024 * 1024
_COMMIT_PARCELS = 64


def parcel_of(events: Sequence[Event]) -> Parcel:
    last = events[-1]
    content = RecordEventsRequest(events=events).SerializeToString()
    return Parcel(last.run_id, last.invocation, last.sequence, time.time(), content)


def usage_only(event: Event) -> Event | None:
    """What a former holder may still record of an event: the money was spent."""
    payload = getattr(event, event.WhichOneof("payload") or "")
    responses, session_id = getattr(payload, "responses", ()), getattr(payload, "session_id", "")
    if not responses and not session_id:
        return None
    if not event.HasField("usage_reported"):
        event.usage_reported.responses.extend(responses)
        event.usage_reported.session_id = session_id
    return event


class Journal:
    """Numbers events when they are written, so that those that the fence stops leave no gap."""

    def __init__(
        self, committer: "Committer", run_id: str, invocation: int, on_fenced: Callable[[], None]
    ) -> None:
        self.run_id = run_id
        self.invocation = invocation
        # The transaction that claimed the run wrote the first event.
        self.last_sequence = 1
        self.holds_run = True
        self._committer = committer
        self._on_fenced = on_fenced
        self._pending: deque[Event] = deque()
        self._progress = Milestones()

    def add(self, event: Event) -> None:
        if self.holds_run or usage_only(event):
            at = event.time
            at.seconds, at.nanos = divmod(time.time_ns(), 10**9)
            self._pending.append(event)
            self._progress.added += 1
            self._committer.schedule(self)

    def commit(self) -> Awaitable[None]:
        """Resolves when all events added so far are on disk, or the fence has stopped them."""
        return self._progress.caught_up()

    def offer(self) -> Offer:
        events: list[Event] = []
        size = 0
        for event in self._pending:
            event.run_id, event.invocation = self.run_id, self.invocation
            event.sequence = self.last_sequence + len(events) + 1
            events.append(event)
            size += event.ByteSize()
            if size >= _PARCEL_BYTES:
                break
        return parcel_of(events), self.holds_run

    def settle(self, stored: Parcel | None) -> bool:
        """Take note of what became of the offer. Returns whether events are still pending."""
        before = len(self._pending)
        if stored:
            for _ in range(stored.last_sequence - self.last_sequence):
                self._pending.popleft()
            self.last_sequence = stored.last_sequence
        else:
            self.holds_run = False
            self._pending = deque(filter(None, map(usage_only, self._pending)))
            self._on_fenced()
        self._progress.advance(before - len(self._pending))
        return bool(self._pending)


class Committer:
    def __init__(self, appender: Appender, shipper: Shipper, outage: Outage, runs: Sized) -> None:
        self._runs = runs
        self._lull = Lull()
        self._appender = appender
        self._shipper = shipper
        self._outage = outage
        # An ordered set, so that a busy run cannot starve the others.
        self._waiting: dict[Journal, None] = {}
        self._wake = asyncio.Event()

    def schedule(self, journal: Journal) -> None:
        self._waiting[journal] = None
        self._wake.set()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            if len(self._runs) > 1:
                await self._lull.wait()
            self._wake.clear()
            await self._commit_some()
            if self._waiting:
                self._wake.set()
                await asyncio.sleep(0)

    async def _commit_some(self) -> None:
        offers: dict[Journal, Offer] = {}
        size = 0
        for journal in self._waiting:
            offers[journal] = offer = journal.offer()
            size += len(offer[0].events)
            if size >= _COMMIT_BYTES or len(offers) == _COMMIT_PARCELS:
                break
        if not offers:
            return
        crash_point("executor.outbox.before_commit")
        stored = await self._append(list(offers.values()))
        crash_point("executor.outbox.after_commit")
        for journal, offer in offers.items():
            # If the fence stopped any, offering each again tells which.
            parcel, accepted = offer[0], stored == len(offers) or await self._append([offer])
            del self._waiting[journal]
            if accepted:
                self._shipper.push(parcel)
            if journal.settle(parcel if accepted else None):
                self._waiting[journal] = None

    def _append(self, offers: Sequence[Offer]) -> Awaitable[int]:
        append = partial(self._appender.append, offers, alone=len(self._runs) == 1)
        return self._outage.retry_until_available(append, RuntallyError)
