"""The outbox: events that are on disk here, and not yet acknowledged by accounting."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, case, delete, func, select, tuple_

from executor_service.lifecycle.run import Run
from executor_service.store.statements import Statement, insert_sql
from executor_service.store.tables import outbox, runs, set_aside, shipped
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import ExpectedEvents
from service_kit import bulk
from service_kit.database import Database


class Parcel(NamedTuple):
    """Consecutive events of one invocation: one row of the outbox."""

    run_id: str
    invocation: int
    last_sequence: int
    written_at: float
    # A serialised RecordEventsRequest. Joined together, several are one too.
    events: bytes


ParcelKey = tuple[str, int, int]

_KEY = (outbox.c.run_id, outbox.c.invocation, outbox.c.last_sequence)
_OPENING = insert_sql(
    outbox.name,
    Parcel._fields,
    f"EXISTS (SELECT 1 FROM {runs.name} "
    "WHERE id = ? AND invocation = ? AND holder = ? AND updated_at = ?)",
)
_DELETE = delete(outbox).where(
    outbox.c.run_id == bindparam("run_id"),
    outbox.c.invocation == bindparam("invocation"),
    outbox.c.last_sequence.between(bindparam("first"), bindparam("last_sequence")),
)


def opening(parcel: Parcel, claimed: Run) -> Statement:
    """Stores a parcel if the claim before it in the transaction won. For others see `appending`."""
    claim = (claimed.id, claimed.invocation, claimed.holder, claimed.updated_at)
    return Statement(_OPENING, (*parcel, *claim))


def waiting(
    connection: Connection, run_id: str | None, before: float, after: ParcelKey, max_bytes: int
) -> list[Parcel]:
    """The next parcels written before a time, of one run or of all."""
    conditions = [tuple_(*_KEY) > tuple_(*after), outbox.c.written_at < before]
    if run_id:
        conditions.append(outbox.c.run_id == run_id)
    sizes = select(func.length(outbox.c.events)).where(*conditions).order_by(*_KEY).limit(5000)
    count = 0
    for size in connection.scalars(sizes).all():
        if max_bytes <= 0:
            break
        count, max_bytes = count + 1, max_bytes - size
    if not count:
        return []
    query = select(outbox).where(*conditions).order_by(*_KEY).limit(count)
    return [Parcel(*row) for row in connection.execute(query)]


def runs_waiting(connection: Connection, run_ids: Sequence[str]) -> list[str]:
    rows = bulk.read_rows(connection, outbox, "run_id", [(each,) for each in run_ids], "run_id")
    return sorted({run_id for (run_id,) in rows})


def remove(connection: Connection, database: Database, keys: Iterable[ParcelKey]) -> None:
    """Drop acknowledged parcels, and remember how far each invocation got."""
    spans: dict[tuple[str, int], dict[str, object]] = {}
    for run_id, invocation, last in sorted(keys):
        span = {"run_id": run_id, "invocation": invocation, "first": last}
        spans.setdefault((run_id, invocation), span)["last_sequence"] = last
    rows = list(spans.values())
    insert = database.insert(shipped)
    old, new = shipped.c.last_sequence, insert.excluded.last_sequence
    furthest = {"last_sequence": case((new > old, new), else_=old)}
    upsert = insert.on_conflict_do_update(index_elements=["run_id", "invocation"], set_=furthest)
    connection.execute(upsert, rows)
    connection.execute(_DELETE, rows)


def put_aside(connection: Connection, refused: Sequence[tuple[Event, str]]) -> None:
    rows = [
        (event.run_id, event.invocation, event.sequence, reason, event.SerializeToString())
        for event, reason in refused
    ]
    bulk.write_rows(connection, set_aside, rows, "skip")


def expected_events(connection: Connection, run_ids: Sequence[str]) -> list[ExpectedEvents]:
    """How many events each invocation of these runs has written."""
    written: dict[tuple[str, int], int] = {}
    read = partial(bulk.read_rows, connection, by="run_id", keys=[(each,) for each in run_ids])
    for table in (shipped, outbox):
        for run_id, invocation, last in read(table, columns="run_id, invocation, last_sequence"):
            written[run_id, invocation] = max(last, written.get((run_id, invocation), 0))
    # Another event may hold a refused one's place, so each is counted as still to come.
    for run_id, invocation in read(set_aside, columns="run_id, invocation"):
        written[run_id, invocation] += 1
    return [
        ExpectedEvents(run_id=run_id, invocation=invocation, last_sequence=last)
        for (run_id, invocation), last in written.items()
    ]
