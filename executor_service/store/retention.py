"""Finds the runs that can no longer be resumed, and notes what has been removed of them."""

from collections.abc import Collection, Sequence
from typing import Literal

import msgspec
from sqlalchemy import Connection, delete, select, update

from executor_service.lifecycle.run import FINAL, Request
from executor_service.store.tables import runs, sessions, signals
from service_kit.session_ids import whole_session

RUNS_AT_ONCE = 200

Chore = Literal["pruned", "cleaned"]


def due(
    connection: Connection,
    chore: Chore,
    ended_before: float,
    after: int,
    spared: Collection[str] = (),
) -> dict[int, str]:
    """The next runs, by number, whose top-level run was completed or cancelled before a time."""
    top = runs.alias("top")
    query = (
        select(runs.c.number, runs.c.id)
        .join(top, top.c.id == runs.c.root_id)
        .where(top.c.status.in_(FINAL), top.c.updated_at <= ended_before)
        .where(~runs.c[chore], runs.c.number > after, top.c.id.not_in(spared))
        .order_by(runs.c.number)
        .limit(RUNS_AT_ONCE)
    )
    return {number: run_id for number, run_id in connection.execute(query)}  # noqa: C416


def read_by_forks(connection: Connection, ended_before: float) -> set[str]:
    """The runs whose results and conversations are needed by forks that are not due themselves."""
    is_due = runs.c.status.in_(FINAL) & (runs.c.updated_at <= ended_before)
    query = (
        select(runs.c.id, runs.c.request, is_due)
        .where(~runs.c.pruned, runs.c.parent_id.is_(None), runs.c.request.contains('"fork":{'))
        # A fork is newer than its original, so one pass follows a chain of forks to its start.
        .order_by(runs.c.number.desc())
    )
    needed = set[str]()
    for run_id, request, was_due in connection.execute(query):
        fork = msgspec.json.decode(request, type=Request).fork
        if fork and (run_id in needed or not was_due):
            needed.add(fork.run_id)
    return needed


def is_over(connection: Connection, run_id: str) -> bool:
    """Its top-level run was completed or cancelled."""
    top = runs.alias("top")
    query = select(top.c.status).join(runs, top.c.id == runs.c.root_id).where(runs.c.id == run_id)
    return connection.scalar(query) in FINAL


def kept_sessions(connection: Connection) -> set[str]:
    """The ids of the sessions that `persist_session` goes on from."""
    return set(map(whole_session, connection.scalars(select(sessions.c.session_id))))


def mark_done(connection: Connection, chore: Chore, run_ids: Sequence[str]) -> None:
    connection.execute(update(runs).where(runs.c.id.in_(run_ids)).values({chore: True}))
    if chore == "pruned":
        connection.execute(delete(signals).where(signals.c.root_id.in_(run_ids)))
