"""An index of who has reported each provider's id, and of which attempts ran in each session.

It only says whom to settle together. So it is only added to, and a stale row or two names with one
number cost a recount and nothing more.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection

from accounting_service.ledger.names import number_of
from accounting_service.ledger.nodes import Node, NodeKey
from accounting_service.ledger.sessions import Session
from accounting_service.ledger.settling import provider_ids
from accounting_service.store.tables import mentions
from service_kit import bulk

_COLUMNS = "name, run_id, node_id, iteration, attempt"

# A node's key, or a session's `holder_of`, and then a number that tells its attempts apart.
_Mentioner = tuple[str, str, str, int]


def holder_of(session_run_id: str) -> NodeKey:
    return session_run_id, "", ""


class Links(NamedTuple):
    # Those of the given nodes and sessions that share something, and all with whom they share it.
    holders: set[NodeKey]
    # The rows of the given ones that the index lacks.
    missing: list[tuple[Any, ...]]


def look_up(
    connection: Connection, nodes: Mapping[NodeKey, Node], sessions: Iterable[Session]
) -> Links:
    own: list[tuple[int, _Mentioner]] = []
    # Attempts look for their session, and it for them. They need not find each other by it.
    wanted: list[tuple[int, _Mentioner]] = []
    drives: list[tuple[int, _Mentioner]] = []
    for key, node in nodes.items():
        for attempt in node.attempts:
            who = (*key, (attempt.invocation << 30) + attempt.number)
            for response_id in provider_ids(attempt):
                own.append((number_of(response_id), who))
            for session_id in attempt.sessions:
                drives.append((number_of(f"ran in {session_id}"), who))
                wanted.append((number_of(f"session {session_id}"), who))
    for session in sessions:
        who = (*holder_of(session.run_id), 0)
        for seen in session.responses.values():
            own += [(number_of(name), who) for name, each in seen.items() if each.names]
        own.append((number_of(f"session {session.id}"), who))
        wanted.append((number_of(f"ran in {session.id}"), who))

    names = {name for name, _ in own}
    is_repeated = len(names) < len(own)
    names.update(name for name, _ in wanted)
    rows = bulk.read_rows(connection, mentions, "name", [(n,) for n in sorted(names)], _COLUMNS)
    stored = {(row[0], tuple(row[1:])) for row in rows}
    exact = [(name, *who) for name, who in drives]
    stored.update(
        (row[0], tuple(row[1:]))
        for row in bulk.read_rows(connection, mentions, _COLUMNS, exact, _COLUMNS)
    )
    missing = [(each[0], *each[1]) for each in (*own, *drives) if each not in stored]

    holders: set[NodeKey] = set()
    if stored or is_repeated or drives:
        by_name: dict[int, set[Any]] = {}
        for name, mentioner in (*stored, *own, *drives):
            by_name.setdefault(name, set()).add(mentioner)
        for name in {name for name, _ in own}:
            if len(by_name[name]) > 1:
                holders.update(each[:3] for each in by_name[name])
        for name, who in wanted:
            if name in by_name:
                holders.update(each[:3] for each in (who, *by_name[name]))
    return Links(holders, missing)


def add(connection: Connection, rows: list[tuple[Any, ...]]) -> None:
    rows.sort()
    bulk.write_rows(connection, mentions, rows, "skip")


def runs_that_mention(connection: Connection, response_ids: Iterable[str]) -> set[str]:
    keys = [(number_of(name),) for name in response_ids]
    return {run_id for (run_id,) in bulk.read_rows(connection, mentions, "name", keys, "run_id")}
