"""An invocation's events on their way to disk. Those of all runs share each commit."""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from weakref import WeakSet

from msgspec.structs import asdict

from executor_service.delivery.milestones import Milestones
from executor_service.delivery.patience import Outage
from executor_service.delivery.shipper import Shipper
from executor_service.store.outbox import APPEND, APPEND_NEW, EventBatch
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.batching import Batcher
from service_kit.crash_points import crash_point
from service_kit.database import Database
from service_kit.errors import RuntallyError, Unavailable
from service_kit.statements import Returned, Row, Template

_COMMIT_BYTES = 1024 * 1024
_COMMIT_JOURNALS = 64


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
        self, appender: "Appender", run_id: str, invocation: int, on_fenced: Callable[[], None]
    ) -> None:
        self.run_id = run_id
        self.invocation = invocation
        # The transaction that claimed the run wrote the first event.
        self.last_sequence = 1
        self.holds_run = True
        self._appender = appender
        self._on_fenced = on_fenced
        self._pending: deque[Event] = deque()
        self._progress = Milestones()
        appender.open_journals.add(self)

    def add(self, event: Event) -> None:
        if self.holds_run or usage_only(event):
            at = event.time
            at.seconds, at.nanos = divmod(time.time_ns(), 10**9)
            self._pending.append(event)
            self._progress.added += 1
            if len(self._pending) == 1:
                self._appender.schedule(self)

    def commit(self) -> Awaitable[None]:
        """Resolves when all events added so far are on disk, or the fence has stopped them."""
        return self._progress.caught_up()

    def next_batch(self, max_bytes: int) -> EventBatch:
        events: list[Event] = []
        size = 0
        for event in self._pending:
            event.run_id, event.invocation = self.run_id, self.invocation
            event.sequence = self.last_sequence + len(events) + 1
            events.append(event)
            size += event.ByteSize()
            if size >= max_bytes:
                break
        return EventBatch.of(events)

    def settle(self, stored: EventBatch | None) -> None:
        """Take note that the batch was stored, or that the fence stopped it."""
        before = len(self._pending)
        if stored:
            for _ in range(stored.last_sequence - self.last_sequence):
                if self._pending.popleft().HasField("invocation_ended"):
                    self._appender.open_journals.discard(self)
            self.last_sequence = stored.last_sequence
        else:
            self.holds_run = False
            self._pending = deque(filter(None, map(usage_only, self._pending)))
        self._progress.advance(before - len(self._pending))
        if self._pending:
            self._appender.schedule(self)
        if not stored:
            self._on_fenced()


class Appender:
    """Appends the journals' events to the outbox, and hands them to the shipper."""

    def __init__(self, database: Database, shipper: Shipper, outage: Outage) -> None:
        self._database = database
        self._shipper = shipper
        self._outage = outage
        # Those that are likely to add more.
        self.open_journals: WeakSet[Journal] = WeakSet()
        self._journals = Batcher(self._append, _COMMIT_JOURNALS, callers=self.open_journals.__len__)

    def schedule(self, journal: Journal) -> None:
        self._journals.submit(journal)

    async def close(self) -> None:
        await self._journals.stop()

    async def _append(self, journals: list[Journal]) -> list[None]:
        # Runs are locked by id, as for a change of status, so that the two cannot deadlock.
        journals = sorted(journals, key=lambda journal: journal.run_id)
        batches = {each: each.next_batch(_COMMIT_BYTES // len(journals)) for each in journals}
        rows = [dict(asdict(batch), needs_run=each.holds_run) for each, batch in batches.items()]
        first = APPEND_NEW if all(journal.holds_run for journal in journals) else APPEND
        # Any later try may find its batches stored, if only the answer to the first was lost.
        commit = partial(self._commit, chain([first], repeat(APPEND)), rows)
        crash_point("executor.outbox.before_commit")
        keys = await self._outage.retry_until_available(commit, RuntallyError)
        crash_point("executor.outbox.after_commit")
        passed = {(run_id, invocation) for run_id, invocation, _ in keys}
        for journal, batch in batches.items():
            is_stored = (batch.run_id, batch.invocation) in passed
            if is_stored:
                self._shipper.push(batch)
            journal.settle(batch if is_stored else None)
        return [None] * len(journals)

    async def _commit(self, templates: Iterator[Template], rows: Sequence[Row]) -> Returned:
        try:
            return (await self._database.commit([next(templates).of(rows)]))[0]
        except RuntallyError:
            raise
        except Exception as error:
            # Whatever it was, the events must be offered again.
            raise Unavailable(f"the database failed: {error}") from None
