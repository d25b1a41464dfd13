"""Provider sessions that are kept from one run to the next."""

from sqlalchemy import Connection, select

from executor_service.store.tables import sessions
from service_kit import bulk


def load(connection: Connection, key: str) -> str:
    return connection.scalar(select(sessions.c.session_id).where(sessions.c.key == key)) or ""


def keep(connection: Connection, key: str, session_id: str) -> None:
    bulk.write_rows(connection, sessions, [(key, session_id)], "replace")
