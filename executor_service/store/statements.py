"""Writes as plain SQL, which a `Committing` connection or an ordinary transaction can run."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from service_kit import bulk


class Statement(NamedTuple):
    # With a ? for each value.
    sql: str
    values: Sequence[object]


class Written(NamedTuple):
    rows: int
    # The boolean that a statement with RETURNING gave for its one row.
    returned: bool = False


def insert_sql(table: str, columns: Sequence[str], condition: str = "true") -> str:
    """Inserts one row if the condition holds, and none of the row's keys is taken."""
    return (
        f"INSERT INTO {table} ({', '.join(columns)}) SELECT {', '.join('?' * len(columns))} "
        f"WHERE {condition} ON CONFLICT DO NOTHING"
    )


def run_in(connection: Connection, statements: Sequence[Statement]) -> list[Written]:
    mark = "?" if bulk.is_sqlite(connection) else "%s"
    results = []
    for sql, values in statements:
        result = connection.exec_driver_sql(sql.replace("?", mark), tuple(values))
        results.append(written(result.rowcount, result.all() if result.returns_rows else ()))
    return results


def written(count: int, returned: Sequence[Sequence[object]]) -> Written:
    return Written(1, bool(returned[0][0])) if returned else Written(count)
