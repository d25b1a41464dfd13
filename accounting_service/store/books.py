"""One transaction's changes to everything that follows from events.

Whatever changes a node, its old figures are taken out of the run's sums and the spend table, and
its new ones are put in. So both always equal the sum of `count` over all attempts.
"""

from collections.abc import Collection, Iterable, Mapping

from sqlalchemy import Connection

from accounting_service.ledger.entries import Entry
from accounting_service.ledger.nodes import (
    Attempt,
    Node,
    NodeKey,
    Position,
    apply,
    can_apply,
    merged_lines,
    new_node,
    set_responses_apart,
)
from accounting_service.ledger.postings import Postings, Side
from accounting_service.ledger.reports import Report
from accounting_service.ledger.runs import Run
from accounting_service.ledger.sessions import Session
from accounting_service.ledger.settling import Party, party_of
from accounting_service.ledger.sums import NOTHING, Fate, Sum, total_of
from accounting_service.store import limits, mentions, nodes, replay, runs, spend, trees
from accounting_service.store.nodes import MAX_INLINE_RESPONSES
from service_kit import bulk

_LOCK = int.from_bytes(b"rtlybook")


def lock(connection: Connection) -> None:
    """Replicas take turns at the books, as an event of one run can change what counts in any."""
    bulk.lock_names(connection, [_LOCK])


class Books:
    """Change `runs`, and store events, before calling `apply`, `observe` or `rebuild`."""

    def __init__(self, connection: Connection, run_ids: Iterable[str]) -> None:
        self._connection = connection
        self.runs: dict[str, Run] = {}
        self._postings = Postings()
        self._before: dict[str, Side] = {}
        self._after: dict[str, Side] = {}
        self._shares: dict[str, trees.Share] = {}
        self._parties: dict[str, Party] = {}
        self._changed: dict[NodeKey, Node] = {}
        self._rebuilt: set[NodeKey] = set()
        self._sessions: dict[str, Session] = {}
        lock(connection)
        self._open(set(run_ids))

    def _open(self, run_ids: set[str]) -> None:
        new = run_ids - self.runs.keys()
        stored = runs.load(self._connection, new)
        for run_id in new:
            run = self.runs[run_id] = stored.get(run_id) or Run()
            self._shares[run_id] = trees.share_of(run)
            if run.invocations:
                self._before[run_id] = Side(self._postings, run_id, run, takes_out=True)
                self._parties[run_id] = party_of(run)

    def apply(self, entries_by_node: Mapping[NodeKey, list[Entry]]) -> None:
        """Takes in new entries. Those of a node must be in order."""
        known = [key for key in entries_by_node if key[0] in self._before]
        stored = nodes.load_current(self._connection, known)
        in_order: dict[NodeKey, Node] = {}
        out_of_order: dict[NodeKey, list[Position]] = {}
        for key, entries in entries_by_node.items():
            node = stored.get(key)
            if node is None:
                in_order[key] = new_node(entries[0])
            elif can_apply(node, entries):
                self._before[key[0]].post(key[1], node)
                in_order[key] = node
            else:
                out_of_order[key] = [(entry.invocation, entry.sequence) for entry in entries]
        continued = {key: node for key, node in stored.items() if key in in_order}
        nodes.fetch_responses(self._connection, continued, entries_by_node)
        for key, node in in_order.items():
            apply(node, entries_by_node[key])
        self._changed.update(in_order)
        if out_of_order:
            self._replace(replay.some_nodes(self._connection, out_of_order))

    def observe(self, sessions: Mapping[str, Session]) -> None:
        """Takes in sessions that have changed, each with all of its events."""
        for run_id, session in sessions.items():
            session.describe(self.runs[run_id])
        self._sessions.update(sessions)

    def rebuild(self, changed: Collection[NodeKey]) -> None:
        """Takes in stored events that were rewritten. A key without a node is of a session."""
        self._replace(replay.some_nodes(self._connection, {key: () for key in changed if key[1]}))
        run_ids = {run_id for run_id, node_id, _ in changed if not node_id}
        self.observe(replay.whole_runs(self._connection, run_ids).sessions)

    def start_over(self) -> None:
        """Builds the runs from their events. What they have in the spend table is not taken out."""
        found = replay.whole_runs(self._connection, list(self.runs))
        for run_id, run in found.runs.items():
            run.prices = self.runs[run_id].prices
        self.runs, self._before, self._parties = found.runs, {}, {}
        nodes.delete_of_runs(self._connection, list(found.runs))
        self._replace(found.nodes)
        self.observe(found.sessions)

    def _replace(self, replayed: Mapping[NodeKey, Node]) -> None:
        self._open({key[0] for key in replayed})
        stored = [key for key in replayed if key[0] in self._before and key not in self._rebuilt]
        split = set()
        for key, page, node in nodes.pages_of_nodes(self._connection, stored):
            if page or key not in self._changed:
                self._before[key[0]].post(key[1], node)
            if page or any(attempt.merged for attempt in node.attempts):
                split.add(key)
        nodes.delete_parts(self._connection, list(split))
        self._rebuilt.update(replayed)
        self._changed.update(replayed)

    def save(self, changed_runs: Collection[str], *, post_spend: bool = True) -> dict[str, Sum]:
        """Writes it all, and returns how each model's usage has changed."""
        connection = self._connection
        self._settle()
        changed = {id_: self.runs[id_] for id_ in {*changed_runs, *(k[0] for k in self._changed)}}
        self._after = {id_: Side(self._postings, id_, run) for id_, run in changed.items()}
        responses = self._merge_responses()
        for key, node in self._changed.items():
            self._after[key[0]].post(key[1], node)
        self._post_unchanged_nodes([run_id for run_id in changed if self._has_moved(run_id)])
        for run_id, after in self._after.items():
            if before := self._before.get(run_id):
                before.close()
            after.close()

        if not post_spend:
            spend.delete_traits(connection, self._postings.traits)
        changes = self._postings.rows() if post_spend else {}
        bulk.write_together(
            connection,
            nodes.saving(self._changed.items()),
            nodes.saving_responses(responses),
            runs.saving(changed),
            spend.saving_traits(self._postings.traits),
            spend.adding(changes),
        )
        spend.delete_emptied(connection, changes)
        limits.save(connection, self._sessions.values())
        shares = {id_: (self._shares[id_], trees.share_of(run)) for id_, run in changed.items()}
        trees.update(connection, shares)
        return self._postings.by_model

    def _settle(self) -> None:
        """Replaces each node that shares a response or a session by what counts in it."""
        links = mentions.look_up(self._connection, self._changed, self._sessions.values())
        mentions.add(self._connection, links.rows)
        shared = links.holders | {key for key, node in self._changed.items() if node.shared}
        # A run's team may become known after its usage.
        if moved := [id_ for id_, was in self._parties.items() if was != party_of(self.runs[id_])]:
            pages = nodes.pages_of_runs(self._connection, moved)
            shared |= {
                key for key, _, node in pages if node.shared and key[0] not in self._sessions
            }
        if not shared and not self._sessions:
            return
        settled = replay.settled(self._connection, shared, self._changed, self._sessions, self.runs)
        self._replace(settled)
        if shared:
            self._share_prices(settled)

    def _merge_responses(self) -> list[tuple[NodeKey, Attempt, Report]]:
        """Keeps the changed nodes small, and returns the responses to store apart from them."""
        apart = []
        for key, node in self._changed.items():
            for attempt in node.attempts:
                if attempt.settled:
                    attempt.settled = merged_lines(attempt.settled)
                if attempt.merged or len(attempt.responses) > MAX_INLINE_RESPONSES:
                    responses = set_responses_apart(attempt)
                    # A shared node is built again from its events, so it needs none of them.
                    if not node.shared:
                        apart += [(key, attempt, response) for response in responses]
        return apart

    def _share_prices(self, settled: Mapping[NodeKey, Node]) -> None:
        """A figure may have come from another run, which has the description of its price."""
        known = {id_: text for run in self.runs.values() for id_, text in run.prices.items()}
        for key, node in settled.items():
            used = {line.price for attempt in node.attempts for line in attempt.settled or ()}
            self.runs[key[0]].prices.update((id_, known[id_]) for id_ in used & known.keys())

    def _has_moved(self, run_id: str) -> bool:
        """Whether nodes that have no new events now count differently."""
        before, after = self._before.get(run_id), self._after[run_id]
        if before is None:
            return False
        if before.origin != after.origin:
            return True
        if before.last_closed == after.last_closed:
            return False
        taken_out = total_of(each for key, each in before.sums.items() if key[0] is Fate.OPEN)
        return self.runs[run_id].sums.get(Fate.OPEN, NOTHING) + taken_out != NOTHING

    def _post_unchanged_nodes(self, run_ids: list[str]) -> None:
        for key, page, node in nodes.pages_of_runs(self._connection, run_ids):
            if key not in (self._rebuilt if page else self._changed):
                self._before[key[0]].post(key[1], node)
                self._after[key[0]].post(key[1], node)
