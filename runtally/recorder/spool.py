"""Events on their way to accounting, in a SQLite file that all recorders of a user share."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from hashlib import sha256
from pathlib import Path

from sqlalchemy import (
    URL,
    Column,
    Connection,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    Update,
    create_engine,
    exists,
    func,
    literal_column,
    select,
)
from sqlalchemy.exc import DBAPIError

from runtally.client.events import BATCH_BYTES, BATCH_EVENTS
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.drivers import SqliteDriver

_metadata = MetaData()
# A writer is one use of a recorder. Its row goes when its last event has been delivered.
_writers = Table(
    "writers",
    _metadata,
    Column("id", Text, primary_key=True),
    Column("destination", Text, nullable=False),
    Column("invocation", Integer, nullable=False, server_default="0"),
    Column("ended", Integer, nullable=False, server_default="0"),
    # Spools that earlier versions wrote have the column under this name.
    Column("as_sub_run", Integer, key="filing", nullable=False, server_default="0"),
)
_events = Table(
    "events",
    _metadata,
    Column("writer", Text, primary_key=True),
    Column("sequence", Integer, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)
_ADD_EVENTS = _events.insert()
_HAS_EVENTS = exists().where(_events.c.writer == _writers.c.id)


class Filing(IntEnum):
    """Where a writer's events are filed, from the first choice to the last."""

    NAMED_RUN = 0
    SUB_RUN = 1
    OWN_RUN = 2


@dataclass(frozen=True)
class Waiting:
    """The oldest undelivered events of one writer."""

    writer: str
    # 0 until one has been chosen.
    invocation: int
    filing: Filing
    events: list[Event]


class Spool:
    """Safe to use from several threads. Any process may deliver any writer's events."""

    def __init__(self, path: Path, destination: str) -> None:
        self.path = path
        self._destination = destination
        self._driver = driver = SqliteDriver(URL.create("sqlite", database=str(path)))
        self._lock = threading.Lock()
        self._engine = create_engine(driver.url, creator=driver.connect, hide_parameters=True)
        with self._transaction() as connection:
            _metadata.create_all(connection)

    def append(self, writer: str, events: Sequence[Event]) -> None:
        rows = [
            {"writer": writer, "sequence": event.sequence, "body": event.SerializeToString()}
            for event in events
        ]
        with self._transaction() as connection:
            if events[0].sequence == 1:
                new = _writers.insert().values(id=writer, destination=self._destination)
                connection.execute(new)
            connection.execute(_ADD_EVENTS, rows)
            if events[-1].HasField("invocation_ended"):
                connection.execute(_writers.update().filter_by(id=writer).values(ended=1))

    def backlog(self) -> list[str]:
        """The writers that have undelivered events, oldest first."""
        query = select(_writers.c.id).filter_by(destination=self._destination).where(_HAS_EVENTS)
        with self._transaction(write=False) as connection:
            return list(connection.scalars(query.order_by(literal_column("rowid"))))

    def oldest(self, writer: str, after: int) -> Waiting | None:
        state = select(_writers.c.invocation, _writers.c.filing).filter_by(id=writer)
        later = select(_events.c.body).filter_by(writer=writer).where(_events.c.sequence > after)
        with self._transaction(write=False) as connection:
            if (found := connection.execute(state).first()) is None:
                return None
            invocation, filing = found
            waiting, size = Waiting(writer, invocation, Filing(filing), []), 0
            with connection.scalars(
                later.order_by(_events.c.sequence).limit(BATCH_EVENTS)
            ) as bodies:
                for body in bodies:
                    waiting.events.append(Event.FromString(body))
                    waiting.events[-1].invocation = waiting.invocation
                    _file_under(waiting.events[-1], waiting.filing, writer)
                    if (size := size + len(body)) > BATCH_BYTES:
                        break
            return waiting if waiting.events else None

    def renumber(self, waiting: Waiting, invocation: int) -> None:
        """Does nothing if another process has renumbered the writer since `waiting` was read."""
        with self._transaction() as connection:
            connection.execute(_if_not_renumbered(waiting).values(invocation=invocation))

    def move(self, waiting: Waiting, filing: Filing) -> None:
        """From now on the writer's events are filed there."""
        change = _if_not_renumbered(waiting).where(_writers.c.filing < filing)
        with self._transaction() as connection:
            connection.execute(change.values(filing=filing, invocation=0))

    def remove(self, writer: str, last_sequence: int) -> None:
        delivered = (_events.c.writer == writer) & (_events.c.sequence <= last_sequence)
        with self._transaction() as connection:
            connection.execute(_events.delete().where(delivered))
            connection.execute(_writers.delete().filter_by(id=writer, ended=1).where(~_HAS_EVENTS))

    def last_sequence(self, writer: str) -> int:
        """0 if all of the writer's events have been delivered."""
        query = select(func.max(_events.c.sequence)).where(_events.c.writer == writer)
        with self._transaction(write=False) as connection:
            return connection.scalar(query) or 0

    def close(self) -> None:
        with self._lock:
            self._engine.dispose()

    @contextmanager
    def _transaction(self, *, write: bool = True) -> Iterator[Connection]:
        try:
            with self._lock, self._engine.begin() as connection:
                connection.exec_driver_sql(self._driver.begin(write=write))
                yield connection
        except DBAPIError as error:
            raise (self._driver.explain(error.orig) or error) from None


def _if_not_renumbered(waiting: Waiting) -> Update:
    return _writers.update().filter_by(id=waiting.writer, invocation=waiting.invocation)


def _file_under(event: Event, filing: Filing, writer: str) -> None:
    if filing is Filing.NAMED_RUN:
        return
    if filing is Filing.SUB_RUN and event.HasField("invocation_started"):
        started = event.invocation_started
        started.parent_run_id, started.parent_node_id = event.run_id, started.workflow or "recorded"
    name = event.run_id if filing is Filing.SUB_RUN else writer
    event.run_id = f"recorded-{sha256(name.encode()).hexdigest()[:32]}"
