"""An index of who has reported each provider's id, and of which attempts ran in each session.

It only says whom to settle together. So it is only added to, and a stale row or two names with one
number cost a recount and nothing more.
"""

from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Connection

from accounting_service.ledger.names import number_of
from accounting_service.ledger.nodes import Node, NodeKey
from accounting_service.ledger.sessions import Session, run_id_of
from accounting_service.ledger.settling import provider_ids
from accounting_service.store import runs
from accounting_service.store.tables import mentions
from service_kit import bulk

_COLUMNS = "name, run_id, node_id, iteration, attempt"

# The name's number, a node's key or a session's `holder_of`, and a number for the node's attempt.
_Row = tuple[int, str, str, str, int]


def holder_of(session_run_id: str) -> NodeKey:
    return session_run_id, "", ""


class Links(NamedTuple):
    # Those of the given nodes and sessions that share something, and all with whom they share it.
    holders: set[NodeKey]
    # Rows of the given ones. They include all that the index lacks.
    rows: list[_Row]


def look_up(
    connection: Connection, nodes: Mapping[NodeKey, Node], sessions: Iterable[Session]
) -> Links:
    responses: list[_Row] = []
    # Attempts of one session need not find each other, so only the session looks for them.
    attempts: list[_Row] = []
    drivers: dict[str, list[NodeKey]] = {}
    for key, node in nodes.items():
        for attempt in node.attempts:
            who = (*key, (attempt.invocation << 30) + attempt.number)
            for name in provider_ids(attempt):
                responses.append((number_of(name), *who))
            for run_id in map(run_id_of, attempt.sessions):
                attempts.append((number_of(run_id), *who))
                drivers.setdefault(run_id, []).append(key)
    observed = {number_of(session.run_id): session for session in sessions}
    for session in observed.values():
        run_id = session.run_id
        for seen in session.responses.values():
            responses += [
                (number_of(n), run_id, "", "", 0) for n, each in seen.items() if each.names
            ]

    holders: set[NodeKey] = set()
    stored_sessions = {id_ for id_, run in runs.load(connection, drivers).items() if run.is_session}
    for run_id in drivers.keys() & {*stored_sessions, *(each.run_id for each in observed.values())}:
        holders.update((holder_of(run_id), *drivers[run_id]))

    numbers = {row[0] for row in responses}
    keys = [(number,) for number in (*sorted(numbers), *observed)]
    stored = set(bulk.read_rows(connection, mentions, "name", keys, _COLUMNS))
    if stored or len(numbers) < len(responses):
        first: dict[int, _Row] = {}
        for row in (*responses, *stored):
            if row[0] in observed:
                holders.update((row[1:4], holder_of(observed[row[0]].run_id)))
            elif first.setdefault(row[0], row) != row:
                holders.update((row[1:4], first[row[0]][1:4]))
        responses = [row for row in responses if row not in stored]
    return Links(holders, responses + attempts)


def runs_missing(connection: Connection, rows: list[_Row]) -> set[str]:
    """The runs of those rows that the index lacks."""
    stored = bulk.read_rows(connection, mentions, _COLUMNS, rows, _COLUMNS)
    return {row[1] for row in set(rows).difference(stored)}


def add(connection: Connection, rows: list[_Row]) -> None:
    rows.sort(key=itemgetter(0))
    bulk.write_rows(connection, mentions, rows, "skip")


def runs_that_mention(connection: Connection, response_ids: Iterable[str]) -> set[str]:
    keys = [(number_of(name),) for name in response_ids]
    return {run_id for (run_id,) in bulk.read_rows(connection, mentions, "name", keys, "run_id")}
