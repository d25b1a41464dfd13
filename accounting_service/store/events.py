"""The stored events. Those that arrive together and follow one another share a row, a pack."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct, msgpack
from sqlalchemy import BigInteger, ColumnElement, Connection, bindparam, func, select, tuple_

from accounting_service.ledger.entries import MAIN_AGENT, Entry, entry_of
from accounting_service.ledger.nodes import Position
from accounting_service.ledger.periods import read_time
from accounting_service.ledger.reports import Report
from accounting_service.store.encoding import decoder, encode
from accounting_service.store.tables import EVENTS_PER_PAGE, events
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit import bulk

Identity = tuple[str, int, int]

_PACK_BYTES = 16 * 1024
_EVENTS_AT_ONCE = 1001
_BYTES_AT_ONCE = 8 * 2**20

_PAGE = "run_id, invocation, page"
_IN_ORDER = (events.c.invocation, events.c.page, events.c.first_sequence)
_FIRST = ("from_invocation", "from_page", "from_sequence")
_LAST = ("to_invocation", "to_page", "to_sequence")


def _given(*names: str) -> ColumnElement[Any]:
    return tuple_(*[bindparam(name, type_=BigInteger) for name in names])


_OF_RUN = select(events).where(events.c.run_id == bindparam("run_id")).order_by(*_IN_ORDER)
_PACKS = _OF_RUN.where(tuple_(*_IN_ORDER).between(_given(*_FIRST), _given(*_LAST)))
_SIZES = (
    _OF_RUN.with_only_columns(*_IN_ORDER, events.c.last_sequence, func.length(events.c.pack))
    .where(tuple_(events.c.invocation, events.c.page) >= _given("invocation", "page"))
    .where(tuple_(events.c.invocation, events.c.last_sequence) > _given("invocation", "sequence"))
    .limit(_EVENTS_AT_ONCE)
)


class StoredEvent(Struct, array_like=True, gc=False):
    # Microseconds since 1970: the event's own time, else its arrival.
    time: int
    # The Event message, as it was offered.
    body: bytes
    # Set once its output is pruned: the digest of the event as it was.
    digest: bytes | None


_unpack = msgpack.Decoder(list[StoredEvent]).decode
_decode_reports = decoder(list[list[Report]])


def add(connection: Connection, new: Iterable[Sequence[Entry]]) -> None:
    """Stores events that are not stored yet, given in order for each run."""
    rows = [_row(pack) for of_run in new for pack in _packs(of_run)]
    bulk.write_rows(connection, events, rows, "fail")


def _row(pack: Sequence[Entry]) -> tuple[Any, ...]:
    first = pack[0]
    return (
        first.run_id,
        *_key_of((first.invocation, first.sequence)),
        pack[-1].sequence,
        first.node_id if len(pack) == 1 else None,
        encode([entry.reports for entry in pack]),
        msgpack.encode([StoredEvent(entry.time, entry.body, entry.digest) for entry in pack]),
    )


def _entries_in(row: Any) -> Iterator[tuple[Event, Entry]]:
    pack = zip(_unpack(row.pack), _decode_reports(row.reports), strict=True)
    for sequence, (stored, reports) in enumerate(pack, row.first_sequence):
        event = Event.FromString(stored.body)
        if not event.sequence:
            # Accounting numbered it.
            event.run_id, event.invocation, event.sequence = row.run_id, row.invocation, sequence
            event.node_id = event.node_id or MAIN_AGENT
        entry = entry_of(event, stored.time, stored.body)
        entry.reports, entry.digest = reports, stored.digest
        entry.absurd_time = event.HasField("time") and read_time(event.time) is None
        yield event, entry


def _packs(entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
    start, size, previous = 0, 0, entries[0]
    for index, entry in enumerate(entries):
        size += len(entry.body)
        if index and (
            entry.sequence != previous.sequence + 1
            or entry.invocation != previous.invocation
            or not entry.sequence % EVENTS_PER_PAGE
            or size > _PACK_BYTES
        ):
            yield entries[start:index]
            start, size = index, len(entry.body)
        previous = entry
    yield entries[start:]


def find(connection: Connection, identities: Collection[Identity]) -> dict[Identity, StoredEvent]:
    """Those of them that are stored."""
    wanted = set(identities)
    pages = {(run_id, number, sequence // EVENTS_PER_PAGE) for run_id, number, sequence in wanted}
    key = f"{_PAGE}, first_sequence"
    spans = bulk.read_rows(connection, events, _PAGE, list(pages), f"{key}, last_sequence")
    keys = [
        (run_id, number, page, first)
        for run_id, number, page, first, last in spans
        if any((run_id, number, sequence) in wanted for sequence in range(first, last + 1))
    ]
    packs = bulk.read_rows(connection, events, key, keys, f"{key}, pack")
    return {
        identity: stored
        for run_id, number, _, first, pack in packs
        for sequence, stored in enumerate(_unpack(pack), first)
        if (identity := (run_id, number, sequence)) in wanted
    }


def after(connection: Connection, run_id: str, position: Position) -> Iterator[tuple[Event, Entry]]:
    """A run's events in order."""
    for row in _rows_after(connection, run_id, position):
        for event, entry in _entries_in(row):
            if (entry.invocation, entry.sequence) > position:
                yield event, entry


def of_nodes(
    connection: Connection, run_id: str, node_ids: Collection[str], first: Position, last: Position
) -> Iterator[Entry]:
    """In order, and of all iterations. They must have no events outside `first` to `last`."""
    node_id = events.c.node_id
    query = _PACKS.where(node_id.is_(None) | bulk.is_one_of(connection, node_id, list(node_ids)))
    for row in connection.execute(query, _between(run_id, _page_of(first), _key_of(last))).all():
        yield from (entry for _, entry in _entries_in(row) if entry.node_id in node_ids)


def of_runs(connection: Connection, run_ids: Collection[str]) -> Iterator[Entry]:
    """Each run's in order."""
    if not run_ids:
        return
    query = select(events).where(bulk.is_one_of(connection, events.c.run_id, list(run_ids)))
    for row in connection.execute(query.order_by(events.c.run_id, *_IN_ORDER)):
        yield from (entry for _, entry in _entries_in(row))


def run_ids_after(connection: Connection, run_id: str, limit: int) -> list[str]:
    query = select(events.c.run_id).where(events.c.run_id > run_id).order_by(events.c.run_id)
    return list(connection.scalars(query.distinct().limit(limit)))


def reports_of_runs(
    connection: Connection, run_ids: Iterable[str]
) -> Iterator[tuple[str, list[Report]]]:
    keys = [(run_id,) for run_id in run_ids]
    for run_id, of_pack in bulk.read_rows(connection, events, "run_id", keys, "run_id, reports"):
        yield run_id, [report for reports in _decode_reports(of_pack) for report in reports]


class Rewrite:
    """Gathers changes to stored events, to be written together."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._rows: list[tuple[Any, ...]] = []

    def change(self, run_id: str, edit: Callable[[Event, Entry], bool]) -> None:
        """`edit` sets an entry's body, digest or reports, and says whether it did."""
        for row in _rows_after(self._connection, run_id, (0, 0)):
            pack = list(_entries_in(row))
            if sum(edit(event, entry) for event, entry in pack):
                self._rows.append(_row([entry for _, entry in pack]))

    def save(self) -> None:
        bulk.write_rows(self._connection, events, self._rows, "replace")


def _rows_after(connection: Connection, run_id: str, position: Position) -> Iterator[Any]:
    """The packs with a later event, fetched a page of a listing, or a few megabytes, at a time."""
    while True:
        start = {"run_id": run_id, "invocation": position[0], "sequence": position[1]}
        found = connection.execute(_SIZES, start | {"page": _page_of(position)[1]}).all()
        for span in _spans(found):
            yield from connection.execute(_PACKS, _between(run_id, span[0], span[-1])).all()
        if len(found) < _EVENTS_AT_ONCE:
            return
        position = (found[-1].invocation, found[-1].last_sequence)


def _spans(sizes: Sequence[Any]) -> Iterator[Sequence[Any]]:
    start = count = total = 0
    for end, (_, _, first, last, size) in enumerate(sizes, 1):
        count, total = count + last - first + 1, total + size
        if count >= _EVENTS_AT_ONCE or total >= _BYTES_AT_ONCE or end == len(sizes):
            yield sizes[start:end]
            start, count, total = end, 0, 0


def _page_of(position: Position) -> tuple[int, int, int]:
    return position[0], position[1] // EVENTS_PER_PAGE, 0


def _key_of(position: Position) -> tuple[int, int, int]:
    return position[0], position[1] // EVENTS_PER_PAGE, position[1]


def _between(run_id: str, first: Sequence[int], last: Sequence[int]) -> dict[str, object]:
    """The parameters of `_PACKS`."""
    return dict(zip(_FIRST + _LAST, (*first[:3], *last[:3]), strict=True), run_id=run_id)
