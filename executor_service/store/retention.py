"""Finds the runs that can no longer be resumed, and notes what has been removed of them."""

from collections.abc import Sequence
from typing import Literal

from sqlalchemy import Connection, select, update

from executor_service.lifecycle.run import FINAL
from executor_service.store.tables import runs, sessions

RUNS_AT_ONCE = 200

Chore = Literal["pruned", "cleaned"]


def due(connection: Connection, chore: Chore, ended_before: float, after: int) -> dict[int, str]:
    """The next runs, by number, whose top-level run was completed or cancelled before a time."""
    top = runs.alias("top")
    query = (
        select(runs.c.number, runs.c.id)
        .join(top, top.c.id == runs.c.root_id)
        .where(top.c.status.in_(FINAL), top.c.updated_at <= ended_before)
        .where(~runs.c[chore], runs.c.number > after)
        .order_by(runs.c.number)
        .limit(RUNS_AT_ONCE)
    )
    return {number: run_id for number, run_id in connection.execute(query)}  # noqa: C416


def is_over(connection: Connection, run_id: str) -> bool:
    """Its top-level run was completed or cancelled."""
    top = runs.alias("top")
    query = select(top.c.status).join(runs, top.c.id == runs.c.root_id).where(runs.c.id == run_id)
    return connection.scalar(query) in FINAL


def kept_sessions(connection: Connection) -> set[str]:
    """The ids of the sessions that `persist_session` goes on from."""
    return set(connection.scalars(select(sessions.c.session_id)))


def mark_done(connection: Connection, chore: Chore, run_ids: Sequence[str]) -> None:
    connection.execute(update(runs).where(runs.c.id.in_(run_ids)).values({chore: True}))
