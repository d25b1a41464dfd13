"""Leases, timed by the database's clock."""

from sqlalchemy import Connection, delete, select

from executor_service.store.tables import leases
from service_kit.database import Database


def renew(connection: Connection, database: Database, holder: str, seconds: float) -> None:
    expiry = {"expires_at": database.now + seconds}
    statement = database.insert(leases).values(holder=holder, **expiry)
    connection.execute(statement.on_conflict_do_update(index_elements=["holder"], set_=expiry))


def release(connection: Connection, holder: str) -> None:
    connection.execute(delete(leases).where(leases.c.holder == holder))


def forget_expired(connection: Connection, database: Database) -> None:
    connection.execute(delete(leases).where(leases.c.expires_at < database.now))


def is_live(connection: Connection, database: Database, holder: str | None) -> bool:
    query = select(leases).where(leases.c.holder == holder, leases.c.expires_at > database.now)
    return connection.execute(query).first() is not None
