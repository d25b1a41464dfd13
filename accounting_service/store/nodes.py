"""The stored nodes, and the responses that are set apart from them."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any

from msgspec import json
from sqlalchemy import Connection, bindparam, delete, select, tuple_

from accounting_service.ledger.entries import Entry
from accounting_service.ledger.nodes import (
    Attempt,
    Node,
    bring_response_back,
    set_old_attempts_apart,
    set_responses_apart,
)
from accounting_service.ledger.reports import Report
from accounting_service.store import bulk
from accounting_service.store.tables import nodes, responses

# run_id, node_id, iteration
NodeKey = tuple[str, str, str]

# Past these, a node is split so that the cost of an event does not grow with its history.
MAX_CURRENT_ATTEMPTS = 8
MAX_INLINE_RESPONSES = 32

_KEY = "run_id, node_id, iteration"
_decode = json.Decoder(Node).decode
_decode_report = json.Decoder(Report).decode


def load_current(connection: Connection, keys: Sequence[NodeKey]) -> dict[NodeKey, Node]:
    wanted = [(*key, 0) for key in keys]
    rows = bulk.read_rows(connection, nodes, f"{_KEY}, page", wanted, f"{_KEY}, state")
    return {(run_id, node_id, turn): _decode(state) for run_id, node_id, turn, state in rows}


def pages_of_nodes(
    connection: Connection, keys: Sequence[NodeKey]
) -> Iterator[tuple[NodeKey, int, Node]]:
    return _pages(bulk.read_rows(connection, nodes, _KEY, keys, f"{_KEY}, page, state"))


def pages_of_runs(
    connection: Connection, run_ids: Iterable[str]
) -> Iterator[tuple[NodeKey, int, Node]]:
    keys = [(run_id,) for run_id in run_ids]
    return _pages(bulk.read_rows(connection, nodes, "run_id", keys, f"{_KEY}, page, state"))


def pages_by_start(
    connection: Connection, run_ids: Iterable[str], since: int, at_once: int
) -> Iterator[tuple[int, NodeKey, Node]]:
    """The pages with an attempt that started at `since` or later, by their earliest start."""
    keys = [(run_id,) for run_id in run_ids]
    columns = f"first_start, {_KEY}, page"
    rows = bulk.read_rows(connection, nodes, "run_id", keys, f"last_start, {columns}")
    wanted = sorted(row[1:] for row in rows if row[0] >= since)
    for index in range(0, len(wanted), at_once):
        some = [row[1:] for row in wanted[index : index + at_once]]
        rows = bulk.read_rows(connection, nodes, f"{_KEY}, page", some, f"{columns}, state")
        for first_start, run_id, node_id, iteration, _, state in sorted(map(tuple, rows)):
            yield first_start, (run_id, node_id, iteration), _decode(state)


def current_after(
    connection: Connection, run_id: str, after: tuple[str, str], limit: int
) -> list[tuple[str, str, Node]]:
    """A run's nodes, in the order of (node_id, iteration)."""
    order = (nodes.c.node_id, nodes.c.iteration)
    query = select(*order, nodes.c.state).order_by(*order).limit(limit)
    query = query.where(
        nodes.c.run_id == run_id, tuple_(*order) > tuple_(*after), nodes.c.page == 0
    )
    rows = connection.execute(query).all()
    return [(node_id, iteration, _decode(state)) for node_id, iteration, state in rows]


def fetch_responses(
    connection: Connection, key: NodeKey, attempt: Attempt, entries: Iterable[Entry]
) -> None:
    """Brings back the attempt's responses that these entries may replace."""
    ids = {report.response_id for entry in entries for report in entry.reports}
    wanted = [(*key, _response_key(attempt, response_id)) for response_id in ids]
    for (report,) in bulk.read_rows(connection, responses, f"{_KEY}, response", wanted, "report"):
        bring_response_back(attempt, _decode_report(report))


def delete_parts(connection: Connection, keys: Sequence[NodeKey]) -> None:
    """Removes all that is stored of these nodes, which are about to be written again."""
    if not keys:
        return
    names = _KEY.split(", ")
    for table in (nodes, responses):
        statement = delete(table).where(*(table.c[name] == bindparam(name) for name in names))
        connection.execute(statement, [dict(zip(names, key, strict=True)) for key in keys])


def save(connection: Connection, changed: Iterable[tuple[NodeKey, Node]]) -> None:
    node_rows = []
    for key, node in changed:
        if len(node.attempts) > MAX_CURRENT_ATTEMPTS and (old := set_old_attempts_apart(node)):
            node_rows.append(_row(key, node.old_pages, old))
        node_rows.append(_row(key, 0, node))
    bulk.write_rows(connection, nodes, node_rows, "replace")


def save_responses_apart(connection: Connection, key: NodeKey, attempt: Attempt) -> None:
    rows = [
        (*key, _response_key(attempt, report.response_id), json.encode(report))
        for report in set_responses_apart(attempt)
    ]
    bulk.write_rows(connection, responses, rows, "replace")


def _row(key: NodeKey, page: int, node: Node) -> tuple[Any, ...]:
    first = last = node.attempts[0].started_at
    if len(node.attempts) > 1:
        starts = [attempt.started_at for attempt in node.attempts]
        first, last = min(starts), max(starts)
    return (*key, page, first, last, json.encode(node))


def _pages(rows: Sequence[Any]) -> Iterator[tuple[NodeKey, int, Node]]:
    for run_id, node_id, iteration, page, state in rows:
        yield (run_id, node_id, iteration), page, _decode(state)


def _response_key(attempt: Attempt, response_id: str) -> str:
    name = f"{attempt.invocation} {attempt.number} {response_id}"
    return blake2b(name.encode(), digest_size=16).hexdigest()
