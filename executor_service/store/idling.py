"""The one question that an idle server asks, twice a second."""

from functools import cache

from sqlalchemy import Connection, Double, Executable, func, literal_column, select

from executor_service.lifecycle.run import UNDER_WAY
from executor_service.store.tables import runs
from service_kit.database import Database


def may_have_work(connection: Connection, database: Database, now: float) -> tuple[bool, float]:
    """False if no run is under way or due; and the database's time."""
    query = _query(database.driver.now)
    under_way, signalled, wake_at, database_time = connection.execute(query).one()
    return bool(under_way or signalled or (wake_at and wake_at <= now)), database_time


@cache
def _query(now_in_sql: str) -> Executable:
    """Building it costs more than running it. Each part goes by an index."""
    is_signalled = (runs.c.signalled_at > 0) & runs.c.wake_at.is_not(None)
    return select(
        select(func.count()).where(runs.c.status.in_(UNDER_WAY)).scalar_subquery(),
        select(func.max(runs.c.signalled_at)).where(is_signalled).scalar_subquery(),
        select(func.min(runs.c.wake_at)).scalar_subquery(),
        literal_column(now_in_sql, Double),
    )
