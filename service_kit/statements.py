"""Writes that take any number of rows, built from SQLAlchemy tables and compiled once.

PostgreSQL gets several rows as one JSON parameter, since each execution is a round trip. SQLite
runs the statement once for each row.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from msgspec import json
from sqlalchemy import (
    JSON,
    ColumnClause,
    ColumnElement,
    Connection,
    LargeBinary,
    Table,
    Text,
    bindparam,
    cast,
    column,
    delete,
    func,
    select,
    true,
)

Row = Mapping[str, object]
# The values of a given row, by name, for use in a statement.
Given = Mapping[str, ColumnElement[Any]]
# What RETURNING gave, for all rows together.
Returned = list[Sequence[Any]]
# Starts an insert that has `on_conflict_do_nothing` and `on_conflict_do_update`.
Insert = Callable[[Table], Any]


def insert_in(dialect: str) -> Insert:
    insert: Insert = import_module(f"sqlalchemy.dialects.{dialect}").insert
    return insert


def compiled_for(dialect: str, statement: Any) -> Any:
    """With named parameters, in the form that the dialect's driver takes."""
    style = "named" if dialect == "sqlite" else "pyformat"
    module = import_module(f"sqlalchemy.dialects.{dialect}")
    return statement.compile(dialect=module.dialect(paramstyle=style))


class Template:
    """`build` makes the statement for one given row, which has these columns."""

    def __init__(
        self, columns: Iterable[ColumnClause[Any]], build: Callable[[Given, Insert], Any]
    ) -> None:
        self._columns = list(columns)
        self._build = build
        self._compiled: dict[tuple[str, bool], tuple[str, Row]] = {}

    def of(self, rows: Sequence[Row]) -> "Statement":
        """Rows are written, and so locked, in their order."""
        return Statement(self, rows)

    def compiled(self, dialect: str, as_json: bool) -> tuple[str, Row]:
        """The SQL, and the constants among its parameters."""
        if (dialect, as_json) not in self._compiled:
            given = _json_rows(self._columns) if as_json else _one_row(self._columns, dialect)
            compiled = compiled_for(dialect, self._build(given, insert_in(dialect)))
            constants = {key: value for key, value in compiled.params.items() if value is not None}
            self._compiled[dialect, as_json] = str(compiled), constants
        return self._compiled[dialect, as_json]


def insert_all(table: Table, given: Given, insert: Insert) -> Any:
    # SQLite needs a WHERE between a SELECT and its ON CONFLICT.
    return insert(table).from_select(list(given), select(*given.values()).where(true()))


def inserting_new(table: Table) -> Template:
    """Inserts the rows of which no key is taken."""
    return Template(table.c, lambda *parts: insert_all(table, *parts).on_conflict_do_nothing())


def deleting(table: Table) -> Template:
    """Deletes the rows with the given primary keys."""
    key = table.primary_key
    return Template(key, lambda given, _: delete(table).where(*[c == given[c.key] for c in key]))


class Statement(NamedTuple):
    template: Template
    rows: Sequence[Row]

    def executions(self, dialect: str) -> list[tuple[str, Row]]:
        """The SQL and parameters to hand to the driver."""
        if not self.rows:
            return []
        as_json = len(self.rows) > 1 and dialect != "sqlite"
        sql, constants = self.template.compiled(dialect, as_json)
        rows = [{"rows": json.encode(self.rows).decode()}] if as_json else self.rows
        return [(sql, {**constants, **row}) for row in rows]


def run_in(connection: Connection, statements: Sequence[Statement]) -> list[Returned]:
    """Run statements as part of an ordinary transaction."""
    results: list[Returned] = []
    for statement in statements:
        results.append([])
        for sql, parameters in statement.executions(connection.dialect.name):
            result = connection.exec_driver_sql(sql, parameters)
            if result.returns_rows:
                results[-1] += map(tuple, result)
    return results


def _one_row(columns: Sequence[ColumnClause[Any]], dialect: str) -> Given:
    given = {each.name: bindparam(each.name, None, each.type) for each in columns}
    if dialect == "sqlite":
        return given
    # PostgreSQL would take a null for text.
    return {name: cast(each, each.type) for name, each in given.items()}


def _json_rows(columns: Sequence[ColumnClause[Any]]) -> Given:
    # In JSON, bytes are base64 text.
    binary = {each.name for each in columns if isinstance(each.type, LargeBinary)}
    fields = [column(each.name, Text if each.name in binary else each.type) for each in columns]
    rows = func.json_to_recordset(cast(bindparam("rows", None, Text), JSON)).table_valued(*fields)
    return {
        each.name: func.decode(each, "base64") if each.name in binary else each
        for each in rows.render_derived("given", with_types=True).c
    }
