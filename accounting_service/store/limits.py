"""The latest reading of each subscription limit."""

from collections.abc import Iterable

from sqlalchemy import Connection, select

from accounting_service.ledger.names import number_of
from accounting_service.ledger.sessions import Session, reading_of
from accounting_service.store.tables import limits
from runtally_api.accounting.v1.spend_pb2 import SubscriptionLimit
from service_kit import bulk

MAX_LISTED = 1000


def save(connection: Connection, sessions: Iterable[Session]) -> None:
    latest: dict[int, tuple[int, bytes]] = {}
    for session in sessions:
        source, user = session.fact("source"), session.user
        for name, timed in session.limits.items():
            limit = SubscriptionLimit(source=source, user=user, reading=reading_of(timed))
            number, offered = number_of(repr((source, user, name))), limit.SerializeToString()
            latest[number] = max(latest.get(number, (0, b"")), (timed[0], offered))
    keys = [(number,) for number in latest]
    for number, time, body in bulk.read_rows(
        connection, limits, "digest", keys, "digest, time, body"
    ):
        latest[number] = max(latest[number], (time, bytes(body)))
    bulk.write_rows(connection, limits, [(id_, *each) for id_, each in latest.items()], "replace")


def newest_first(connection: Connection) -> list[SubscriptionLimit]:
    query = select(limits.c.body).order_by(limits.c.time.desc(), limits.c.digest).limit(MAX_LISTED)
    return [SubscriptionLimit.FromString(body) for body in connection.scalars(query)]
