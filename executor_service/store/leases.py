"""Leases, timed by the database's clock."""

from functools import cache
from typing import Any

from sqlalchemy import Connection, Double, column, delete, literal_column, select

from executor_service.store.tables import leases
from service_kit.database import Database
from service_kit.statements import Given, Insert, Template, deleting, insert_all, run_in

_RELEASE = deleting(leases)


@cache
def _renewal(now_in_sql: str) -> Template:
    def build(given: Given, insert: Insert) -> Any:
        expiry = literal_column(now_in_sql, Double) + given["seconds"]
        new = insert_all(leases, {"holder": given["holder"], "expires_at": expiry}, insert)
        return new.on_conflict_do_update(index_elements=["holder"], set_=new.excluded)

    return Template([leases.c.holder, column("seconds", Double)], build)


def renew(connection: Connection, database: Database, holder: str, seconds: float) -> None:
    run_in(connection, [_renewal(database.driver.now).of([{"holder": holder, "seconds": seconds}])])


def release(connection: Connection, holder: str) -> None:
    run_in(connection, [_RELEASE.of([{"holder": holder}])])


def forget_expired(connection: Connection, database: Database) -> None:
    connection.execute(delete(leases).where(leases.c.expires_at < database.now))


def is_live(connection: Connection, database: Database, holder: str | None) -> bool:
    query = select(leases).where(leases.c.holder == holder, leases.c.expires_at > database.now)
    return connection.execute(query).first() is not None
