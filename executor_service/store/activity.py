"""How far the runs that may be changing have got, for the feed of changes."""

from typing import NamedTuple

from sqlalchemy import Connection, ScalarSelect, Table, bindparam, func, select, union

from executor_service.lifecycle.run import Status
from executor_service.store.tables import outbox, runs, shipped


class Activity(NamedTuple):
    root_id: str
    parent_id: str | None
    team: str
    status: str
    updated_at: float
    # The number of the current invocation's last event that is on disk, and that accounting has.
    written: int | None
    shipped: int | None


def _last_event(table: Table) -> ScalarSelect[int]:
    is_current = (table.c.run_id == runs.c.id) & (table.c.invocation == runs.c.invocation)
    return select(func.max(table.c.last_sequence)).where(is_current).scalar_subquery()


_ALL = select(
    *runs.c["id", "root_id", "parent_id", "team", "status", "updated_at"],
    _last_event(outbox),
    _last_event(shipped),
)
# Each half goes by an index.
_QUERY = union(
    _ALL.where(runs.c.status == Status.RUNNING), _ALL.where(runs.c.updated_at > bindparam("since"))
)


def recent_activity(connection: Connection, since: float) -> dict[str, Activity]:
    """By id, the runs that are running, and those whose status changed after a time."""
    rows = connection.execute(_QUERY, {"since": since})
    return {run_id: Activity(*rest) for run_id, *rest in rows}
