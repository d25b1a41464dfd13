"""The stored events."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from msgspec import json
from sqlalchemy import ColumnElement, Connection, func, select, tuple_

from accounting_service.ledger.entries import Entry, entry_of
from accounting_service.ledger.nodes import Position
from accounting_service.ledger.periods import read_time
from accounting_service.ledger.reports import Report
from accounting_service.store.tables import events
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit import bulk

Identity = tuple[str, int, int]

_IDENTITY = "run_id, invocation, sequence"
_POSITION = tuple_(events.c.invocation, events.c.sequence)
_IN_ORDER = (events.c.invocation, events.c.sequence)
_ROWS_AT_ONCE = 1001
_BYTES_AT_ONCE = 8 * 2**20

_decode_reports = json.Decoder(list[Report]).decode


def row_of(entry: Entry, digest: bytes | None = None) -> tuple[Any, ...]:
    reports = json.encode(entry.reports) if entry.reports else None
    return (
        entry.run_id,
        entry.invocation,
        entry.sequence,
        entry.node_id,
        entry.time,
        digest,
        reports,
        entry.body,
    )


def bodies_of(
    connection: Connection, identities: Sequence[Identity]
) -> dict[Identity, tuple[bytes, bytes | None]]:
    """The body of each that is stored, and its digest if it was pruned."""
    rows = bulk.read_rows(connection, events, _IDENTITY, identities, f"{_IDENTITY}, body, digest")
    return {(run_id, number, seq): (body, digest) for run_id, number, seq, body, digest in rows}


def of_nodes(
    connection: Connection, run_id: str, node_ids: Collection[str], first: Position, last: Position
) -> Iterator[Entry]:
    """In order, and of all iterations."""
    query = select(events).where(_between(run_id, first, last)).order_by(*_IN_ORDER)
    query = query.where(bulk.is_one_of(connection, events.c.node_id, list(node_ids)))
    return (entry_in(row)[1] for row in connection.execute(query).all())


def rows_after(connection: Connection, run_id: str, after: Position) -> Iterator[Any]:
    """A run's rows in order, fetched a few megabytes at a time."""
    sizes = select(*_IN_ORDER, func.length(events.c.body)).order_by(*_IN_ORDER).limit(_ROWS_AT_ONCE)
    while found := connection.execute(
        sizes.where(events.c.run_id == run_id, tuple_(*after) < _POSITION)
    ).all():
        for first, last in _spans(found):
            query = select(events).where(_between(run_id, first, last)).order_by(*_IN_ORDER)
            yield from connection.execute(query).all()
            after = last
        if len(found) < _ROWS_AT_ONCE:
            return


def reports_of_runs(
    connection: Connection, run_ids: Iterable[str]
) -> Iterator[tuple[str, list[Report]]]:
    keys = [(run_id,) for run_id in run_ids]
    for run_id, reports in bulk.read_rows(connection, events, "run_id", keys, "run_id, reports"):
        if reports is not None:
            yield run_id, _decode_reports(reports)


def entry_in(row: Any) -> tuple[Event, Entry]:
    *_, time, digest, reports, body = row
    event = Event.FromString(body)
    entry = entry_of(event, time, body)
    entry.pruned = digest is not None
    entry.absurd_time = event.HasField("time") and read_time(event.time) is None
    if reports is not None:
        entry.reports = _decode_reports(reports)
    return event, entry


def _between(run_id: str, first: Position, last: Position) -> ColumnElement[bool]:
    return (events.c.run_id == run_id) & _POSITION.between(tuple_(*first), tuple_(*last))


def _spans(sizes: Sequence[Any]) -> Iterator[tuple[Position, Position]]:
    first, total = None, 0
    for index, (invocation, sequence, size) in enumerate(sizes, 1):
        first = first or (invocation, sequence)
        total += size
        if total >= _BYTES_AT_ONCE or index == len(sizes):
            yield first, (invocation, sequence)
            first, total = None, 0
