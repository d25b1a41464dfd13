"""Nodes, sessions and runs, built again from their stored events. Nothing here writes."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import Connection

from accounting_service.ledger.entries import Entry
from accounting_service.ledger.nodes import (
    Node,
    NodeKey,
    Position,
    new_node,
    relate_attempts,
    take_entry,
)
from accounting_service.ledger.runs import Run, note_entry
from accounting_service.ledger.sessions import Session
from accounting_service.ledger.settling import settle, settle_alone
from accounting_service.store import events, mentions, nodes, runs


class Replayed(NamedTuple):
    """As their own events give them: nothing is settled, summed or set apart."""

    runs: dict[str, Run]
    nodes: dict[NodeKey, Node]
    sessions: dict[str, Session]


def whole_runs(connection: Connection, run_ids: Collection[str]) -> Replayed:
    found = Replayed({}, {}, {})
    for entry in events.of_runs(connection, run_ids):
        run_id = entry.run_id
        if run_id not in found.runs:
            found.runs[run_id] = Run()
        note_entry(found.runs[run_id], entry)
        if entry.node_id:
            _add(found.nodes, entry)
        elif entry.agent:
            if run_id not in found.sessions:
                found.sessions[run_id] = Session(run_id)
            found.sessions[run_id].take(entry)
    for run_id, session in found.sessions.items():
        session.describe(found.runs[run_id])
    for node in found.nodes.values():
        relate_attempts(node)
    return found


def some_nodes(
    connection: Connection, positions: Mapping[NodeKey, Iterable[Position]]
) -> dict[NodeKey, Node]:
    """The positions are of events that the stored nodes may not know of yet."""
    stored = nodes.load_current(connection, list(positions))
    spans: dict[str, list[Position]] = {}
    node_ids: dict[str, set[str]] = {}
    for key, new in positions.items():
        known = (stored[key].first, stored[key].last) if key in stored else ()
        spans.setdefault(key[0], []).extend((*known, *new))
        node_ids.setdefault(key[0], set()).add(key[1])
    built: dict[NodeKey, Node] = {}
    for run_id, span in spans.items():
        # A node whose row is gone may have events anywhere in its run.
        first, last = min(span, default=(0, 0)), max(span, default=(2**32, 0))
        for entry in events.of_nodes(connection, run_id, node_ids[run_id], first, last):
            if (run_id, entry.node_id, entry.iteration) in positions:
                _add(built, entry)
    for node in built.values():
        relate_attempts(node)
    return built


def _add(built: dict[NodeKey, Node], entry: Entry) -> None:
    """The entry is not kept, since it may hold a large output."""
    key = (entry.run_id, entry.node_id, entry.iteration)
    if key not in built:
        built[key] = new_node(entry)
    take_entry(built[key], entry)


def settled(
    connection: Connection,
    holders: set[NodeKey],
    unsaved: Mapping[NodeKey, Node],
    sessions: Mapping[str, Session],
    known_runs: Mapping[str, Run],
) -> dict[NodeKey, Node]:
    """What counts in these nodes and sessions, and in all that share anything with them.

    `sessions` and `known_runs` need not be read again. Each of those sessions is in the result,
    and is used up.
    """
    group = Replayed({}, {}, {})
    reached: set[NodeKey] = set()
    while holders := holders - reached:
        reached |= holders
        spans = {
            key: (unsaved[key].first, unsaved[key].last) if key in unsaved else ()
            for key in holders
            if key[1]
        }
        more_nodes = some_nodes(connection, spans)
        run_ids = {run_id for run_id, node_id, _ in holders if not node_id}
        more = whole_runs(connection, run_ids - sessions.keys()).sessions
        more |= {run_id: sessions[run_id] for run_id in run_ids & sessions.keys()}
        group.nodes.update(more_nodes)
        group.sessions.update(more)
        holders = mentions.look_up(connection, more_nodes, more.values()).holders
    unknown = {key[0] for key in reached} - known_runs.keys()
    # A run's own row may be what a rebuild is about to repair.
    of_group = {run_id: Run() for run_id in unknown} | runs.load(connection, unknown)
    result = settle(group.nodes, group.sessions.values(), {**of_group, **known_runs})
    for run_id in sessions.keys() - group.sessions.keys():
        result |= settle_alone(sessions[run_id])
    return result


class Recount(NamedTuple):
    # Without their sums and prices.
    runs: dict[str, Run]
    # Those of each run, with every response that counts.
    nodes: dict[str, dict[NodeKey, Node]]
    links: mentions.Links


def recount(connection: Connection, run_ids: Collection[str]) -> Recount:
    found = whole_runs(connection, run_ids)
    links = mentions.look_up(connection, found.nodes, found.sessions.values())
    counted = found.nodes | settled(
        connection, links.holders, found.nodes, found.sessions, found.runs
    )
    by_run: dict[str, dict[NodeKey, Node]] = {run_id: {} for run_id in found.runs}
    for key, node in counted.items():
        if key[0] in by_run:
            by_run[key[0]][key] = node
    return Recount(found.runs, by_run, links)
