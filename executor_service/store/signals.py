"""The events that `wait` nodes wait for, and what they were signalled with."""

from sqlalchemy import Connection, select, update

from executor_service.store.tables import runs, signals
from service_kit.database import Database
from service_kit.errors import FailedPrecondition


def expect(
    connection: Connection, database: Database, root_id: str, wait: str, event: str, deadline: float
) -> tuple[str, float] | None:
    """Open a wait, unless it is open. Returns its payload and time if it has been signalled."""
    row = {"root_id": root_id, "wait": wait, "event": event, "deadline": deadline}
    connection.execute(database.insert(signals).values(row).on_conflict_do_nothing())
    query = select(signals.c.payload, signals.c.signalled_at)
    payload, at = connection.execute(query.filter_by(root_id=root_id, wait=wait)).one()
    return None if at is None else (payload, at)


def deliver(connection: Connection, root_id: str, event: str, payload: str, now: float) -> None:
    """Give it to every open wait for that event, in a run and its sub-runs."""
    is_open = (
        (signals.c.root_id == root_id)
        & signals.c.signalled_at.is_(None)
        & (signals.c.deadline > now)
    )
    signal = update(signals).where(is_open, signals.c.event == event)
    if not connection.execute(signal.values(payload=payload, signalled_at=now)).rowcount:
        awaited = sorted(set(connection.scalars(select(signals.c.event).where(is_open))))
        instead = f"; it waits for {', '.join(awaited)}" if awaited else ""
        raise FailedPrecondition(f"run {root_id} is not waiting for {event[:80]!r}{instead}")
    connection.execute(update(runs).where(runs.c.id == root_id).values(signalled_at=now))
