"""Events on their way to accounting, in a SQLite file that all recorders of a user share."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from hashlib import sha256
from itertools import islice
from pathlib import Path

from sqlalchemy import URL

from runtally.client.events import BATCH_BYTES, BATCH_EVENTS
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.drivers import SqliteDriver

# A writer is one use of a recorder. Its row goes when its last event has been delivered.
_TABLES = (
    "CREATE TABLE IF NOT EXISTS writers (id TEXT PRIMARY KEY, destination TEXT NOT NULL,"
    " invocation INTEGER NOT NULL DEFAULT 0, ended INTEGER NOT NULL DEFAULT 0,"
    " as_sub_run INTEGER NOT NULL DEFAULT 0)",
    "CREATE TABLE IF NOT EXISTS events (writer TEXT NOT NULL, sequence INTEGER NOT NULL,"
    " body BLOB NOT NULL, PRIMARY KEY (writer, sequence))",
)


class Place(IntEnum):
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
    place: Place
    events: list[Event]


class Spool:
    """Safe to use from several threads. Any process may deliver any writer's events."""

    def __init__(self, path: Path, destination: str) -> None:
        self.path = path
        self._destination = destination
        self._driver = SqliteDriver(URL.create("sqlite", database=str(path)))
        self._lock = threading.Lock()
        with self._explained():
            self._connection = self._driver.connect()
        with self._transaction() as connection:
            for table in _TABLES:
                connection.execute(table)

    def append(self, writer: str, events: Sequence[Event]) -> None:
        with self._transaction() as connection:
            if events[0].sequence == 1:
                connection.execute(
                    "INSERT INTO writers (id, destination) VALUES (?, ?)",
                    (writer, self._destination),
                )
            rows = ((writer, event.sequence, event.SerializeToString()) for event in events)
            connection.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
            if events[-1].HasField("invocation_ended"):
                connection.execute("UPDATE writers SET ended = 1 WHERE id = ?", (writer,))

    def backlog(self) -> list[str]:
        """The writers that have undelivered events, oldest first."""
        with self._transaction(write=False) as connection:
            query = (
                "SELECT id FROM writers WHERE destination = ?"
                " AND EXISTS (SELECT 1 FROM events WHERE writer = id) ORDER BY rowid"
            )
            return [writer for (writer,) in connection.execute(query, (self._destination,))]

    def oldest(self, writer: str, after: int) -> Waiting | None:
        with self._transaction(write=False) as connection:
            query = "SELECT invocation, as_sub_run FROM writers WHERE id = ?"
            found = connection.execute(query, (writer,)).fetchone()
            if found is None:
                return None
            waiting, size = Waiting(writer, found[0], Place(found[1]), []), 0
            query = "SELECT body FROM events WHERE writer = ? AND sequence > ? ORDER BY sequence"
            with closing(connection.execute(query, (writer, after))) as rows:
                for (body,) in islice(rows, BATCH_EVENTS):
                    waiting.events.append(Event.FromString(body))
                    waiting.events[-1].invocation = waiting.invocation
                    _file_under(waiting.events[-1], waiting.place, writer)
                    if (size := size + len(body)) > BATCH_BYTES:
                        break
            return waiting if waiting.events else None

    def renumber(self, waiting: Waiting, invocation: int) -> None:
        """Does nothing if another process has renumbered the writer since `waiting` was read."""
        with self._transaction() as connection:
            connection.execute(
                "UPDATE writers SET invocation = ? WHERE id = ? AND invocation = ?",
                (invocation, waiting.writer, waiting.invocation),
            )

    def move(self, waiting: Waiting, place: Place) -> None:
        """From now on the writer's events are filed there."""
        with self._transaction() as connection:
            connection.execute(
                "UPDATE writers SET as_sub_run = ?, invocation = 0"
                " WHERE id = ? AND invocation = ? AND as_sub_run < ?",
                (place, waiting.writer, waiting.invocation, place),
            )

    def remove(self, writer: str, last_sequence: int) -> None:
        with self._transaction() as connection:
            connection.execute(
                "DELETE FROM events WHERE writer = ? AND sequence <= ?", (writer, last_sequence)
            )
            connection.execute(
                "DELETE FROM writers WHERE id = ? AND ended"
                " AND NOT EXISTS (SELECT 1 FROM events WHERE writer = id)",
                (writer,),
            )

    def last_sequence(self, writer: str) -> int:
        """0 if all of the writer's events have been delivered."""
        with self._transaction(write=False) as connection:
            query = "SELECT coalesce(max(sequence), 0) FROM events WHERE writer = ?"
            return int(connection.execute(query, (writer,)).fetchone()[0])

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def _transaction(self, *, write: bool = True) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained(), self._connection as connection:
            connection.execute(self._driver.begin(write=write))
            yield connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise (self._driver.explain(error) or error) from None


def _file_under(event: Event, place: Place, writer: str) -> None:
    if place is Place.NAMED_RUN:
        return
    if place is Place.SUB_RUN and event.HasField("invocation_started"):
        started = event.invocation_started
        started.parent_run_id, started.parent_node_id = event.run_id, started.workflow or "recorded"
    name = event.run_id if place is Place.SUB_RUN else writer
    event.run_id = f"recorded-{sha256(name.encode()).hexdigest()[:32]}"
