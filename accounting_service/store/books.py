"""One transaction's changes to everything that follows from events.

Whatever changes a node, its old figures are taken out of the run's sums and the spend table, and
its new ones are put in. So both always equal the sum of `count` over all attempts.
"""

from collections.abc import Collection, Iterable, Mapping

from sqlalchemy import Connection

from accounting_service.ledger.counting import count
from accounting_service.ledger.entries import Entry
from accounting_service.ledger.nodes import Node, Position, apply, can_apply, new_node
from accounting_service.ledger.periods import QUARTER
from accounting_service.ledger.runs import Origin, Run, caller, gap_times, last_closed_invocation
from accounting_service.ledger.sums import NOTHING, UNKNOWN, Fate, Sum, add_to, total_of
from accounting_service.store import events, nodes, runs, spend, trees
from accounting_service.store.nodes import MAX_INLINE_RESPONSES, NodeKey


class _Side:
    """Figures of one run as it was before the transaction, or as it is after it."""

    def __init__(self, run: Run, takes_out: bool) -> None:
        self.takes_out = takes_out
        self.origin: Origin = run.origin
        self.last_closed = last_closed_invocation(run)
        self.gap_times = gap_times(run)
        self.sums: dict[tuple[Fate, str, int], Sum] = {}


class Books:
    """Locks runs. Change `runs`, and store events, before calling `apply` or `rebuild`."""

    def __init__(self, connection: Connection, run_ids: Iterable[str]) -> None:
        self._connection = connection
        self.runs = runs.lock(connection, run_ids)
        self._before = {
            run_id: _Side(run, True) for run_id, run in self.runs.items() if run.invocations
        }
        self._shares = {run_id: trees.share_of(run) for run_id, run in self.runs.items()}
        self._after: dict[str, _Side] = {}
        self._changed: dict[NodeKey, Node] = {}
        self._rebuilt: set[NodeKey] = set()
        self._spend: dict[spend.SpendKey, Sum] = {}

    def apply(self, entries_by_node: Mapping[NodeKey, list[Entry]]) -> None:
        """Takes in new entries. Those of a node must be in order."""
        known = [key for key in entries_by_node if key[0] in self._before]
        stored = nodes.load_current(self._connection, known)
        out_of_order: dict[NodeKey, list[Position]] = {}
        for key, entries in entries_by_node.items():
            node = stored.get(key)
            if node is None:
                node = new_node(entries[0])
            elif can_apply(node, entries):
                self._post(self._before[key[0]], key, node)
                for attempt in node.attempts:
                    if attempt.merged:
                        nodes.fetch_responses(self._connection, key, attempt, entries)
            else:
                out_of_order[key] = [(entry.invocation, entry.sequence) for entry in entries]
                continue
            apply(node, entries)
            self._changed[key] = node
        if out_of_order:
            self.rebuild(out_of_order)

    def rebuild(self, new_positions: Mapping[NodeKey, list[Position]]) -> dict[NodeKey, Node]:
        """Builds stored nodes again from their events, which now include those at the positions."""
        rebuilt = self.replay(new_positions)
        split = set()
        for key, page, node in nodes.pages_of_nodes(self._connection, list(rebuilt)):
            self._post(self._before[key[0]], key, node)
            if page or any(attempt.merged for attempt in node.attempts):
                split.add(key)
        nodes.delete_parts(self._connection, list(split))
        self._rebuilt.update(rebuilt)
        self._changed.update(rebuilt)
        return rebuilt

    def replay(self, new_positions: Mapping[NodeKey, list[Position]]) -> dict[NodeKey, Node]:
        """What `rebuild` would make of the nodes, with nothing set apart. It changes nothing."""
        positions: dict[str, list[Position]] = {}
        node_ids: dict[str, set[str]] = {}
        for key, node in nodes.load_current(self._connection, list(new_positions)).items():
            positions.setdefault(key[0], []).extend((node.first, node.last, *new_positions[key]))
            node_ids.setdefault(key[0], set()).add(key[1])
        entries_by_node: dict[NodeKey, list[Entry]] = {}
        for run_id, of_run in positions.items():
            first, last = min(of_run), max(of_run)
            for entry in events.of_nodes(self._connection, run_id, node_ids[run_id], first, last):
                key = (run_id, entry.node_id, entry.iteration)
                if key in new_positions:
                    entries_by_node.setdefault(key, []).append(entry)
        replayed = {key: new_node(entries[0]) for key, entries in entries_by_node.items()}
        for key, node in replayed.items():
            apply(node, entries_by_node[key])
        return replayed

    def save(self, changed_runs: Collection[str]) -> dict[str, Sum]:
        """Writes it all, and returns how each model's usage has changed."""
        self._after = {run_id: _Side(self.runs[run_id], False) for run_id in changed_runs}
        for key, node in self._changed.items():
            for attempt in node.attempts:
                if attempt.merged or len(attempt.responses) > MAX_INLINE_RESPONSES:
                    nodes.save_responses_apart(self._connection, key, attempt)
            self._post(self._after[key[0]], key, node)
        self._post_unchanged_nodes([run_id for run_id in changed_runs if self._has_moved(run_id)])

        by_model: dict[str, Sum] = {}
        for run_id, after in self._after.items():
            if before := self._before.get(run_id):
                self._close(self.runs[run_id], before, by_model)
            self._close(self.runs[run_id], after, by_model)
        nodes.save(self._connection, self._changed.items())
        runs.save(self._connection, {run_id: self.runs[run_id] for run_id in changed_runs})
        # Last, because all replicas add to the same few rows and hold them until they commit.
        shares = {id_: (self._shares[id_], trees.share_of(self.runs[id_])) for id_ in changed_runs}
        trees.update(self._connection, shares)
        spend.add(self._connection, self._spend)
        return by_model

    def _post(self, side: _Side, key: NodeKey, node: Node) -> None:
        for attempt in node.attempts:
            figure = count(attempt, side.last_closed)
            fate = figure.fate
            for line in figure.lines:
                quarter = line.time // QUARTER
                amount = -line.amount if side.takes_out else line.amount
                add_to(side.sums, (fate, line.model, quarter), amount)
                add_to(self._spend, (spend.NODE, quarter, key[1], fate), amount)
                if line.unpriced:
                    unpriced = Sum(unpriced=amount.unpriced)
                    add_to(self._spend, (spend.UNPRICED, quarter, line.unpriced, fate), unpriced)
                    run, start = self.runs[key[0]], attempt.start
                    _tally(run.unpriced, line.unpriced, amount.unpriced)
                    made_by = caller(key[1], start.provider, start.model)
                    _tally(run.unpriced_callers, made_by, amount.unpriced)

    def _has_moved(self, run_id: str) -> bool:
        """Whether nodes that have no new events now count differently."""
        before, after = self._before.get(run_id), self._after[run_id]
        if before is None:
            return False
        was, now = before.origin, after.origin
        if (was.workflow, was.labels) != (now.workflow, now.labels):
            return True
        if before.last_closed == after.last_closed:
            return False
        taken_out = total_of(each for key, each in before.sums.items() if key[0] is Fate.OPEN)
        return self.runs[run_id].sums.get(Fate.OPEN, NOTHING) + taken_out != NOTHING

    def _post_unchanged_nodes(self, run_ids: list[str]) -> None:
        for key, page, node in nodes.pages_of_runs(self._connection, run_ids):
            if key not in (self._rebuilt if page else self._changed):
                self._post(self._before[key[0]], key, node)
                self._post(self._after[key[0]], key, node)

    def _close(self, run: Run, side: _Side, by_model: dict[str, Sum]) -> None:
        for (fate, model, _), amount in side.sums.items():
            add_to(by_model, model, amount)
            add_to(run.sums, fate, amount)
            if run.sums[fate] == NOTHING:
                del run.sums[fate]
        # What missing events spent is unknown, and belongs to no known model or node.
        for time in side.gap_times:
            unknown = -UNKNOWN if side.takes_out else UNKNOWN
            add_to(side.sums, (Fate.OPEN, "", time // QUARTER), unknown)
            add_to(self._spend, (spend.NODE, time // QUARTER, "", Fate.OPEN), unknown)
        origin = side.origin
        for (fate, model, quarter), amount in side.sums.items():
            add_to(self._spend, (spend.MODEL, quarter, model, fate), amount)
            add_to(self._spend, (spend.WORKFLOW, quarter, origin.workflow, fate), amount)
            for label, value in origin.labels.items():
                add_to(self._spend, (spend.LABEL + label, quarter, value, fate), amount)


def _tally(counts: dict[str, int], name: str, change: int) -> None:
    if total := counts.pop(name, 0) + change:
        counts[name] = total
