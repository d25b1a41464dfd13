"""Reads Archon's database, SQLite or PostgreSQL, without changing it."""

import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from service_kit.drivers import PostgresDriver, driver_for, first_line
from service_kit.errors import InvalidArgument, NotFound
from service_kit.home import typed_path

_RUNS = "remote_agent_workflow_runs"
_EVENTS = "remote_agent_workflow_events"
_RUN_COLUMNS = (
    "id",
    "workflow_name",
    "status",
    "parent_run_id",
    "metadata",
    "started_at",
    "completed_at",
)
# The read holds one snapshot, and waits for accounting in between.
_IDLE_SECONDS = 600
# A mistyped URL, or libpq's `key=value` form, is taken for a path.
_CREDENTIALS = re.compile(r":.*@|password\s*=", re.IGNORECASE)

Json = dict[str, Any]


@dataclass(frozen=True)
class SourceRun:
    id: str
    workflow: str
    status: str
    parent_id: str
    metadata: Json
    started_at: datetime | None
    completed_at: datetime | None


@dataclass(frozen=True)
class SourceRow:
    type: str
    step: str
    # None if it is not a JSON object.
    data: Json | None
    time: datetime | None


class Source:
    def __init__(self, connection: Any, placeholder: str) -> None:
        self._connection, self._placeholder = connection, placeholder
        self._run_columns = self._columns(_RUNS)
        ordered = "event_order" in self._columns(_EVENTS)
        # Times are whole seconds in SQLite and ids are random, but its rowid follows the writes.
        last = "rowid" if isinstance(connection, sqlite3.Connection) else "id"
        self._order = f"created_at, {'COALESCE(event_order, 0), ' if ordered else ''}{last}"

    def runs(self) -> list[SourceRun]:
        columns = [name if name in self._run_columns else "NULL" for name in _RUN_COLUMNS]
        rows = self._connection.execute(f"SELECT {_as_text(columns)} FROM {_RUNS}")
        return [
            SourceRun(run_id, name, status, parent, _json(metadata) or {}, _time(start), _time(end))
            for run_id, name, status, parent, metadata, start, end in rows
        ]

    def rows(self, run_id: str) -> Iterator[SourceRow]:
        columns = _as_text(["event_type", "step_name", "data", "created_at"])
        query = (
            f"SELECT {columns} FROM {_EVENTS} WHERE workflow_run_id = {self._placeholder}"
            f" AND event_type NOT IN ('tool_called', 'tool_completed') ORDER BY {self._order}"
        )
        for kind, step, data, time in self._connection.execute(query, (run_id,)):
            yield SourceRow(kind, step, _json(data), _time(time))

    def _columns(self, table: str) -> set[str]:
        cursor = self._connection.execute(f"SELECT * FROM {table} LIMIT 0")
        return {column[0] for column in cursor.description}


@contextmanager
def open_source(location: str) -> Iterator[Source]:
    """`location` is the path of a SQLite file, or a database URL."""
    driver = driver_for(location, _IDLE_SECONDS, writes=False) if "://" in location else None
    failure: type[Exception] = sqlite3.Error
    try:
        if isinstance(driver, PostgresDriver):
            import psycopg

            failure, name = psycopg.Error, "the PostgreSQL database"
            # Times are read as text, whose form is otherwise the server's choice.
            begin = f"{driver.begin(write=False)}; SET LOCAL DateStyle = ISO"
            connection, placeholder = driver.connect(), "%s"
        else:
            path = driver.path if driver else typed_path(location, "DB")
            name = str(path)
            connection, placeholder, begin = _open_sqlite(path), "?", "BEGIN"
        with closing(connection):
            connection.execute(begin)
            yield Source(connection, placeholder)
    except failure as error:
        cause = first_line(error)
        raise InvalidArgument(f"cannot read {name} as Archon's database: {cause}") from None


def _open_sqlite(path: Path) -> sqlite3.Connection:
    if not path.is_file():
        raise NotFound(
            f"{'DB' if _CREDENTIALS.search(str(path)) else path} is not a file or a "
            "postgresql:// URL; Archon keeps its database in ~/.archon/archon.db"
        )
    path = path.resolve()
    # Without a log nobody has it open, and a plain reader would leave a log and an index behind.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    connection = sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, isolation_level=None)
    connection.text_factory = lambda text: text.decode(errors="replace")
    return connection


def _as_text(columns: Sequence[str]) -> str:
    return ", ".join(
        f"COALESCE(CAST({column} AS TEXT), '') AS text_{n}" for n, column in enumerate(columns)
    )


def _json(text: str) -> Json | None:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _time(text: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
