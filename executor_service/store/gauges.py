"""The metrics that count runs over all executors."""

from sqlalchemy import Connection, func, select

from executor_service.lifecycle.run import Status
from executor_service.store.tables import runs
from service_kit.database import Database
from service_kit.metrics import Gauge

_GAUGES = {
    Status.PENDING: Gauge("runtally_runs_queued", "Runs that wait for an executor."),
    Status.PAUSED: Gauge("runtally_runs_paused", "Runs that wait for a person, time or event."),
}


async def count_runs(database: Database) -> None:
    counts = await database.read(_top_level_runs_by_status)
    for status, gauge in _GAUGES.items():
        gauge.set(counts.get(status, 0))


def _top_level_runs_by_status(connection: Connection) -> dict[str, int]:
    query = select(runs.c.status, func.count()).group_by(runs.c.status)
    query = query.where(runs.c.status.in_(list(_GAUGES)), runs.c.id == runs.c.root_id)
    return dict(connection.execute(query).tuples().all())
