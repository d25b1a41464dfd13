"""The outbox: events that are on disk here, and not yet acknowledged by accounting."""

import collections
import time
from collections.abc import AsyncIterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Self

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    Integer,
    Table,
    column,
    delete,
    exists,
    func,
    select,
    tuple_,
)

from executor_service.store.tables import outbox, receipts, runs, set_aside, shipped
from runtally_api.accounting.v1.accounting_pb2 import RecordEventsRequest
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import ExpectedEvents
from service_kit import bulk
from service_kit.database import Database
from service_kit.logs import get_logger
from service_kit.metrics import Counter
from service_kit.statements import Given, Insert, Template, insert_all

log = get_logger(__name__)

REFUSED = Counter("runtally_outbox_refused_total", "Events that accounting refused.")

_PAGE_BYTES = 1024 * 1024
_KEY = (outbox.c.run_id, outbox.c.invocation, outbox.c.last_sequence)
_SIZES = select(func.length(outbox.c.events)).order_by(*_KEY).limit(5000)


class EventBatch(Struct, frozen=True, order=True, gc=False):
    """Consecutive events of one invocation: one row of the outbox."""

    run_id: str
    invocation: int
    last_sequence: int
    written_at: float
    # A serialised RecordEventsRequest. Joined together, several are one too.
    events: bytes

    @classmethod
    def of(cls, events: Sequence[Event]) -> Self:
        last = events[-1]
        content = RecordEventsRequest(events=events).SerializeToString()
        return cls(last.run_id, last.invocation, last.sequence, time.time(), content)


def _insert_where(given: Given, insert: Insert, condition: ColumnElement[bool]) -> Any:
    rows = select(*[given[each.key] for each in outbox.c]).where(condition)
    return insert(outbox).from_select(outbox.c.keys(), rows)


def _was_stored(given: Given) -> ColumnElement[bool]:
    waiting, gone = [
        exists().where(
            table.c.run_id == given["run_id"],
            table.c.invocation == given["invocation"],
            table.c.last_sequence >= given["last_sequence"],
        )
        for table in (outbox.alias("waiting"), shipped)
    ]
    return waiting | gone


def _fence(given: Given) -> ColumnElement[bool]:
    is_current = (runs.c.invocation == given["invocation"]) & (runs.c.status == "running")
    run = select(is_current).where(runs.c.id == given["run_id"])
    return run.with_for_update(read=True).scalar_subquery()


def _append_new(given: Given, insert: Insert) -> Any:
    return _insert_where(given, insert, _fence(given)).returning(*_KEY)


def _append(given: Given, insert: Insert) -> Any:
    # A commit whose answer was lost is made again, perhaps after a takeover. It still stands.
    allowed = ~given["needs_run"] | _fence(given) | _was_stored(given)
    statement = _insert_where(given, insert, allowed)
    again = {"events": statement.excluded.events}
    return statement.on_conflict_do_update(index_elements=_KEY, set_=again).returning(*_KEY)


def _open(given: Given, insert: Insert) -> Any:
    is_claimed = exists().where(
        runs.c.id == given["run_id"], runs.c.invocation == given["invocation"]
    )
    return _insert_where(given, insert, is_claimed & ~_was_stored(given))


def _note_shipped(given: Given, insert: Insert) -> Any:
    statement = insert_all(shipped, given, insert)
    return statement.on_conflict_do_update(
        index_elements=shipped.primary_key,
        set_=dict(statement.excluded),
        where=statement.excluded.last_sequence > shipped.c.last_sequence,
    )


def _note_receipt(given: Given, insert: Insert) -> Any:
    was_refused = exists().where(*[each == given[each.key] for each in set_aside.primary_key])
    rows = select(*given.values()).where(~was_refused)
    return insert(receipts).from_select(receipts.c.keys(), rows).on_conflict_do_nothing()


def _delete(given: Given, _insert: Insert) -> Any:
    return delete(outbox).where(
        outbox.c.run_id == given["run_id"],
        outbox.c.invocation == given["invocation"],
        outbox.c.last_sequence.between(given["first"], given["last_sequence"]),
    )


# Stores batches and returns their keys. One that `needs_run` is stored only while its invocation
# holds the run: this is the fence. Appending again is harmless.
APPEND = Template([*outbox.c, column("needs_run", Boolean)], _append)
# The same at less cost, for batches that need their runs and have never been offered.
APPEND_NEW = Template(outbox.c, _append_new)
# Follows a claim in its transaction. If another claim won, that one has stored the first event.
OPEN_INVOCATION = Template(outbox.c, _open)
_NOTE_SHIPPED = Template(shipped.c, _note_shipped)
_NOTE_RECEIPT = Template(receipts.c, _note_receipt)
_DELETE = Template([*_KEY, column("first", Integer)], _delete)


class OutboxTable:
    """The executor's outbox, as a shipper uses it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def stored(self, run_id: str | None, before: float) -> AsyncIterator[list[EventBatch]]:
        conditions = [outbox.c.written_at < before]
        if run_id:
            conditions.append(outbox.c.run_id == run_id)
        page = await self._database.read(_first_page, *conditions)
        while page:
            yield page
            is_later = tuple_(*_KEY) > (
                page[-1].run_id,
                page[-1].invocation,
                page[-1].last_sequence,
            )
            page = await self._database.read(_first_page, is_later, *conditions)

    async def remove(self, batches: Sequence[EventBatch]) -> None:
        """Also remembers how far each invocation got, and in which order they were acknowledged."""
        now, rows = time.time(), []
        times = {batch.run_id: now + index * 1e-6 for index, batch in enumerate(batches)}
        for _, group in groupby(sorted(batches), attrgetter("run_id", "invocation")):
            span = list(group)
            first, last = span[0], span[-1]
            receipt = {"sequence": last.last_sequence, "acknowledged_at": times[last.run_id]}
            rows.append(dict(asdict(last), first=first.last_sequence, **receipt))
        await self._database.commit(
            [each.of(rows) for each in (_NOTE_SHIPPED, _NOTE_RECEIPT, _DELETE)]
        )

    async def set_aside(self, refused: Sequence[tuple[Event, str]]) -> None:
        rows = [
            (event.run_id, event.invocation, event.sequence, reason, event.SerializeToString())
            for event, reason in refused
        ]
        await self._database.write(bulk.write_rows, set_aside, rows, "skip")
        REFUSED.inc(len(refused))
        for event, reason in refused:
            log.error("event_set_aside", run=event.run_id, node=event.node_id, reason=reason)


def _first_page(connection: Connection, *conditions: ColumnElement[bool]) -> list[EventBatch]:
    count = total = 0
    for size in connection.scalars(_SIZES.where(*conditions)).all():
        if total < _PAGE_BYTES:
            count, total = count + 1, total + size
    if not count:
        return []
    query = select(outbox).where(*conditions).order_by(*_KEY).limit(count)
    return [EventBatch(**row) for row in connection.execute(query).mappings()]


def _rows_of(connection: Connection, run_ids: Sequence[str], table: Table, columns: str) -> Any:
    return bulk.read_rows(connection, table, "run_id", [(each,) for each in run_ids], columns)


def runs_waiting(connection: Connection, run_ids: Sequence[str]) -> list[str]:
    return sorted({run_id for (run_id,) in _rows_of(connection, run_ids, outbox, "run_id")})


def expected_events(connection: Connection, run_ids: Sequence[str]) -> list[ExpectedEvents]:
    """How many events each invocation of these runs has written."""
    written: collections.Counter[tuple[str, int]] = collections.Counter()
    for table in (shipped, outbox):
        rows = _rows_of(connection, run_ids, table, "run_id, invocation, last_sequence")
        for run_id, invocation, last in rows:
            written[run_id, invocation] = max(last, written[run_id, invocation])
    # Another event may hold a refused one's place, so each is counted as still to come.
    written.update(_rows_of(connection, run_ids, set_aside, "run_id, invocation"))
    return [
        ExpectedEvents(run_id=run_id, invocation=invocation, last_sequence=last)
        for (run_id, invocation), last in written.items()
    ]
