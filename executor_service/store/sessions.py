"""Provider sessions that are kept from one run to the next."""

from sqlalchemy import Connection, select

from executor_service.store.tables import sessions
from service_kit.database import Database


def load(connection: Connection, key: str) -> str:
    return connection.scalar(select(sessions.c.session_id).where(sessions.c.key == key)) or ""


def keep(connection: Connection, database: Database, key: str, session_id: str) -> None:
    value = {"session_id": session_id}
    statement = database.insert(sessions).values(key=key, **value)
    connection.execute(statement.on_conflict_do_update(index_elements=["key"], set_=value))
