"""Reads and writes many rows in one statement.

A statement for each row would cost a round trip on PostgreSQL, and on SQLite a hand-over of the
interpreter's lock, which the executor shares in embedded mode. Lists of values and look-ups are
written as SQL, since SQLAlchemy is slow over thousands of parameters and has no planner hints.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain, starmap
from typing import Any, Literal, NamedTuple

from msgspec import json
from sqlalchemy import (
    ARRAY,
    Column,
    ColumnElement,
    Connection,
    Integer,
    LargeBinary,
    Table,
    Text,
    any_,
    func,
    literal,
    literal_column,
    select,
    text,
)
from sqlalchemy.exc import DBAPIError

from service_kit.statements import compiled_for, insert_in

# What happens to a stored row that has the same primary key as a written one.
OnConflict = Literal["fail", "skip", "replace", "add"]

_MAX_SQLITE_ROWS = 512
# Stands for the rows, so that SQLAlchemy compiles each insert once.
_ROWS = "VALUES ..."
_VALUE = select(literal_column("value", Text))
_NEW_VALUE: dict[str, Callable[[Any, Any], Any]] = {
    "replace": lambda _, new: new,
    "add": lambda stored, new: stored + new,
}


class Write(NamedTuple):
    table: Table
    rows: Sequence[Sequence[Any]]
    on_conflict: OnConflict


def is_sqlite(connection: Connection) -> bool:
    return connection.dialect.name == "sqlite"


def write_rows(
    connection: Connection, table: Table, rows: Sequence[Sequence[Any]], on_conflict: OnConflict
) -> None:
    """Rows are written, and so locked, in their order."""
    write_together(connection, Write(table, rows, on_conflict))


def write_together(connection: Connection, *writes: Write) -> None:
    """One round trip on PostgreSQL. The tables must differ, and may be written in any order."""
    if is_sqlite(connection):
        for write in writes:
            _write_to_sqlite(connection, *write)
    elif wanted := [write for write in writes if write.rows]:
        statement = _postgres_inserts(*[(write.table, write.on_conflict) for write in wanted])
        arrays = [
            _as_array(column, values)
            for table, rows, _ in wanted
            for column, values in zip(table.columns, zip(*rows, strict=True), strict=True)
        ]
        _run(connection, statement, arrays)


def read_rows(
    connection: Connection, table: Table, by: str, keys: Sequence[Sequence[Any]], columns: str
) -> Sequence[tuple[Any, ...]]:
    """The rows whose columns `by`, which must lead an index, equal one of `keys`.

    "a, b" is a key of two columns. "a or b" looks in two indexes, and a row in both comes twice.
    """
    if not keys:
        return ()
    selects = [_select(table, each, columns, is_sqlite(connection)) for each in by.split(" or ")]
    return _run(connection, " UNION ALL ".join(selects), _as_json(keys) * len(selects))


def delete_rows(
    connection: Connection, table: Table, by: str, keys: Sequence[Sequence[Any]], only: str = "true"
) -> None:
    """Of the rows that `read_rows` would find, those that meet the SQL condition `only`."""
    if not keys:
        return
    start = f"DELETE FROM {table.name} WHERE {only} AND"
    if is_sqlite(connection):
        key = ", ".join(f"json_extract(value, '$[{index}]')" for index in range(len(keys[0])))
        # Without the 0, SQLite uses the index only for columns of the same type as the first.
        _run(
            connection, f"{start} (0, {by}) IN (SELECT 0, {key} FROM json_each(?))", _as_json(keys)
        )
    else:
        found = _select(table, by, "ctid", False)
        # A plan that was kept from when the table was small would go on reading all of it.
        _run(connection, f"{start} ctid = ANY(ARRAY({found}))", _as_json(keys), prepare=False)


def is_one_of(
    connection: Connection, column: ColumnElement[str], texts: list[str]
) -> ColumnElement[bool]:
    """Like IN, without a limit on the number of values."""
    if is_sqlite(connection):
        return column.in_(_VALUE.select_from(func.json_each(json.encode(texts).decode())))
    return column == any_(literal(texts, ARRAY(Text)))


def lock_names(connection: Connection, names: Iterable[int]) -> None:
    """Until it ends, no other transaction gets any of them. SQLite has one writer anyway."""
    if not is_sqlite(connection):
        for name in sorted(names):
            _run(connection, "SELECT pg_advisory_xact_lock(%s)", (name,))


def _run(
    connection: Connection, statement: str, parameters: Sequence[Any], **options: bool
) -> Sequence[Any]:
    """On the driver itself, since SQLAlchemy would take longer than a small statement does."""
    try:
        cursor = connection.connection.execute(statement, parameters, **options)
        return cursor.fetchall() if cursor.description else ()
    except connection.dialect.loaded_dbapi.Error as error:
        raise DBAPIError(None, None, error) from None


def _write_to_sqlite(
    connection: Connection, table: Table, rows: Sequence[Sequence[Any]], on_conflict: OnConflict
) -> None:
    for start in range(0, len(rows), _MAX_SQLITE_ROWS):
        some = rows[start : start + _MAX_SQLITE_ROWS]
        # Padded to a power of two, so that the few statements stay in the driver's cache.
        size = 1 << (len(some) - 1).bit_length()
        padding = [0] * len(table.columns) * (size - len(some))
        values = (*chain.from_iterable(some), *padding, len(some))
        _run(connection, _sqlite_insert(table, size, on_conflict), values)


def _as_json(rows: Sequence[Sequence[Any]]) -> tuple[str]:
    return (json.encode(rows).decode(),)


@cache
def _select(table: Table, by: str, columns: str, sqlite: bool) -> str:
    key_columns = [table.c[name] for name in by.split(", ")]
    if sqlite:
        matches = " AND ".join(
            f"{column.name} = json_extract(wanted.value, '$[{index}]')"
            for index, column in enumerate(key_columns)
        )
        return f"SELECT {columns} FROM json_each(?) wanted CROSS JOIN {table.name} ON {matches}"
    matches = " AND ".join(
        f"{column.name} = {_from_json(column, index)}" for index, column in enumerate(key_columns)
    )
    # OFFSET keeps the planner to one index look-up for each key, whatever its statistics say.
    return (
        "SELECT found.* FROM jsonb_array_elements(%s::jsonb) item, "
        f"LATERAL (SELECT {columns} FROM {table.name} WHERE {matches} OFFSET 0) found"
    )


@cache
def _sqlite_insert(table: Table, rows: int, on_conflict: OnConflict) -> str:
    row = f"({','.join('?' * len(table.columns))})"
    source = f"SELECT * FROM (VALUES {','.join([row] * rows)}) LIMIT ?"
    return _insert("sqlite", table, on_conflict).replace(_ROWS, source)


@cache
def _postgres_inserts(*writes: tuple[Table, OnConflict]) -> str:
    *others, last = starmap(_postgres_insert, writes)
    named = ", ".join(f"write{number} AS ({other})" for number, other in enumerate(others))
    return f"WITH {named} {last}" if others else last


def _postgres_insert(table: Table, on_conflict: OnConflict) -> str:
    source = f"SELECT {', '.join(map(_from_array, table.columns))}"
    return _insert("postgresql", table, on_conflict).replace(_ROWS, source)


def _as_array(column: Column[Any], values: Sequence[Any]) -> object:
    """For `_from_array`. psycopg is slow to write arrays, so integers and texts go as one text."""
    if isinstance(column.type, LargeBinary):
        return list(values)
    listed = json.encode(values).decode()
    return f"{{{listed[1:-1]}}}" if isinstance(column.type, Integer) else listed


def _from_array(column: Column[Any]) -> str:
    if isinstance(column.type, LargeBinary):
        return "unnest(%b::bytea[])"
    if isinstance(column.type, Integer):
        return "unnest(%t::bigint[])"
    return "json_array_elements_text(%t::json)"


def _from_json(column: Column[Any], index: int) -> str:
    if isinstance(column.type, Integer):
        return f"(item -> {index})::bigint"
    return f"(item ->> {index})"


@cache
def _insert(dialect: str, table: Table, on_conflict: OnConflict) -> str:
    statement = insert_in(dialect)(table).from_select(table.c, text(_ROWS).columns(*table.c))
    # An error ends the whole transaction, so SQLite need not keep a journal to undo one statement.
    statement = statement.prefix_with("OR FAIL", dialect="sqlite")
    if on_conflict == "skip":
        statement = statement.on_conflict_do_nothing()
    elif on_conflict != "fail":
        changes = {}
        for stored in table.c:
            if not stored.primary_key:
                new = statement.excluded[stored.key]
                changes[stored] = _NEW_VALUE[on_conflict](stored, new)
        statement = statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes)
    return str(compiled_for(dialect, statement))
