"""The stored nodes, and the responses that are set apart from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from hashlib import blake2b
from struct import Struct
from typing import Any

from sqlalchemy import Connection, Select, Text, bindparam, select, tuple_

from accounting_service.ledger.entries import Entry
from accounting_service.ledger.nodes import (
    Attempt,
    Node,
    NodeKey,
    StartOrder,
    bring_response_back,
    set_old_attempts_apart,
    start_order,
    went_ahead,
)
from accounting_service.ledger.reports import Report
from accounting_service.store.encoding import decoder, encode
from accounting_service.store.tables import nodes, responses
from service_kit import bulk

# Past these, a node is split so that the cost of an event does not grow with its history.
MAX_CURRENT_ATTEMPTS = 8
MAX_INLINE_RESPONSES = 8

_KEY = "run_id, node_id, iteration"
# Big-endian, so that the bytes sort as the numbers do.
_START_ORDER = Struct(">QII")
_decode = decoder(Node)
_decode_report = decoder(Report)


def load_current(connection: Connection, keys: Sequence[NodeKey]) -> dict[NodeKey, Node]:
    wanted = [(*key, 0) for key in keys]
    rows = bulk.read_rows(connection, nodes, f"{_KEY}, page", wanted, f"{_KEY}, state")
    return {(run_id, node_id, turn): _decode(state) for run_id, node_id, turn, state in rows}


def pages_of_nodes(
    connection: Connection, keys: Sequence[NodeKey]
) -> Iterator[tuple[NodeKey, int, Node]]:
    return _pages(bulk.read_rows(connection, nodes, _KEY, keys, f"{_KEY}, page, state"))


def latest_that_went_ahead(
    connection: Connection, keys: Sequence[NodeKey]
) -> dict[NodeKey, Attempt]:
    """For each node that has one, its latest attempt that was neither skipped nor left unsent."""
    latest: dict[NodeKey, Attempt] = {}
    for key, _, page in pages_of_nodes(connection, keys):
        for attempt in filter(went_ahead, page.attempts):
            known = latest.get(key, attempt)
            if (attempt.invocation, attempt.number) >= (known.invocation, known.number):
                latest[key] = attempt
    return latest


def pages_of_runs(
    connection: Connection, run_ids: Iterable[str]
) -> Iterator[tuple[NodeKey, int, Node]]:
    keys = [(run_id,) for run_id in run_ids]
    return _pages(bulk.read_rows(connection, nodes, "run_id", keys, f"{_KEY}, page, state"))


def pages_by_start(
    connection: Connection, run_ids: Iterable[str], since: StartOrder, at_once: int
) -> Iterator[tuple[StartOrder, NodeKey, Node]]:
    """The pages with an attempt that started at `since` or later, by their earliest start."""
    order = (nodes.c.first_start, *nodes.primary_key)
    query = select(*order, nodes.c.state).order_by(*order)
    query = query.where(bulk.is_one_of(connection, nodes.c.run_id, list(run_ids)))
    rest = query = query.where(nodes.c.last_start >= _START_ORDER.pack(*since))
    while True:
        rows: Sequence[Any] = connection.execute(rest.limit(at_once)).all()
        for first_start, run_id, node_id, iteration, _, state in rows:
            yield _START_ORDER.unpack(first_start), (run_id, node_id, iteration), _decode(state)
        if len(rows) < at_once:
            return
        rest = query.where(tuple_(*order) > tuple_(*rows[-1][:-1]))
        at_once *= 4


def current_after(
    connection: Connection, run_id: str, after: tuple[str, str], limit: int
) -> Iterator[tuple[NodeKey, Node]]:
    """The nodes of a run, in the order of (node_id, iteration)."""
    values = {"run_id": run_id, "node_id": after[0], "iteration": after[1], "limit": limit}
    rows: Sequence[Any] = connection.execute(_current_query(), values).all()
    for node_id, iteration, state in rows:
        yield (run_id, node_id, iteration), _decode(state)


@cache
def _current_query() -> Select[Any]:
    order = (nodes.c.node_id, nodes.c.iteration)
    query = select(*order, nodes.c.state).order_by(*order).limit(bindparam("limit"))
    return query.where(
        nodes.c.run_id == bindparam("run_id"),
        tuple_(*order) > tuple_(*(bindparam(column.name, type_=Text) for column in order)),
        nodes.c.page == 0,
    )


def fetch_responses(
    connection: Connection, stored: Mapping[NodeKey, Node], new: Mapping[NodeKey, Iterable[Entry]]
) -> None:
    """Brings back those of the nodes' responses that their new entries may replace."""
    wanted = {
        (*key, _response_key(attempt, report.response_id)): attempt
        for key, node in stored.items()
        for attempt in node.attempts
        if attempt.merged
        for entry in new[key]
        for report in entry.reports
    }
    by = f"{_KEY}, response"
    for row in bulk.read_rows(connection, responses, by, list(wanted), f"{by}, report"):
        bring_response_back(wanted[row[:-1]], _decode_report(row[-1]))


def delete_parts(connection: Connection, keys: Sequence[NodeKey]) -> None:
    """Removes all that is stored of these nodes, which are about to be written again."""
    for table in (nodes, responses):
        bulk.delete_rows(connection, table, _KEY, keys)


def delete_of_runs(connection: Connection, run_ids: list[str]) -> None:
    for table in (nodes, responses):
        bulk.delete_rows(connection, table, "run_id", [(run_id,) for run_id in run_ids])


def saving(changed: Iterable[tuple[NodeKey, Node]]) -> bulk.Write:
    node_rows = []
    for key, node in changed:
        if len(node.attempts) > MAX_CURRENT_ATTEMPTS and (old := set_old_attempts_apart(node)):
            node_rows.append(_row(key, node.old_pages, old))
        node_rows.append(_row(key, 0, node))
    return bulk.Write(nodes, node_rows, "replace")


def saving_responses(apart: Iterable[tuple[NodeKey, Attempt, Report]]) -> bulk.Write:
    rows = [
        (*key, _response_key(attempt, report.response_id), encode(report))
        for key, attempt, report in apart
    ]
    return bulk.Write(responses, rows, "replace")


def _row(key: NodeKey, page: int, node: Node) -> tuple[Any, ...]:
    attempts = node.attempts
    first = last = _START_ORDER.pack(*start_order(attempts[0]))
    if len(attempts) > 1:
        starts = [_START_ORDER.pack(*start_order(attempt)) for attempt in attempts]
        first, last = min(starts), max(starts)
    return (*key, page, first, last, encode(node))


def _pages(rows: Sequence[Any]) -> Iterator[tuple[NodeKey, int, Node]]:
    for run_id, node_id, iteration, page, state in rows:
        yield (run_id, node_id, iteration), page, _decode(state)


def _response_key(attempt: Attempt, response_id: str) -> str:
    name = f"{attempt.invocation} {attempt.number} {response_id}"
    return blake2b(name.encode(), digest_size=16).hexdigest()
