"""What a run's events say about its nodes so far. Both views of a run in progress draw on it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import nsmallest

from runtally.reports.run_times import WAITING_KINDS, seconds
from runtally.reports.run_view import STOP_REASONS, top_level_id, waits_for_provider
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import Totals
from runtally_api.executor.v1.executor_pb2 import Run, WatchRunResponse

# When not all nodes fit on the screen, those of the lowest rank are shown.
_RANKS = {"running": 0, "retrying": 0, "waiting": 0, "failed": 1, "stopped": 1, "pending": 4}
_RANK_OF_NEXT_TO_START = 2
_RANK_OF_OTHERS = 3
_BEGINNINGS = ("continuing its session", "starting afresh")


@dataclass(slots=True)
class NodeProgress:
    node_id: str
    # Its place in the file; a body's nodes follow their group.
    position: tuple[int, int]
    state: str = "pending"
    iteration: str = ""
    attempt: int = 0
    # What it is doing, or why it ended as it did.
    note: str = ""
    # Whether the attempt continues a session or starts afresh, if there was one.
    beginning: str = ""
    started_at: float = 0.0
    ended_at: float = 0.0

    @property
    def label(self) -> str:
        iteration = f" [{self.iteration}]" if self.iteration else ""
        return self.node_id + iteration + (f" (try {self.attempt})" if self.attempt > 1 else "")

    def elapsed(self, now: float) -> float | None:
        return max(0.0, (self.ended_at or now) - self.started_at) if self.started_at else None


class Progress:
    def __init__(self, run: Run, node_ids: Iterable[str] = ()) -> None:
        self.run = run
        self.started_at = seconds(run.updated_at)
        self.usage: Totals | None = None
        self.waiting_for = ""
        self.nodes = {id_: NodeProgress(id_, (index, 0)) for index, id_ in enumerate(node_ids)}

    def apply_header(self, update: WatchRunResponse) -> None:
        if update.HasField("run"):
            self.run = update.run
        if update.HasField("usage"):
            self.usage = update.usage
        self.waiting_for = update.waiting_for

    def apply_update(self, update: WatchRunResponse) -> None:
        self.apply_header(update)
        for event in update.events:
            self.apply(event)

    def apply(self, event: Event) -> NodeProgress | None:
        """Returns the node, if the event changed what is shown of it."""
        kind, at = event.WhichOneof("payload"), seconds(event.time)
        if kind == "invocation_started":
            self._start_over(at)
        if not event.node_id or kind == "output_chunk":
            return None
        node = self._node(event.node_id)
        if kind == "usage_reported":
            activity = event.usage_reported.activity
            if activity in ("", node.note):
                return None
            if node.state in ("failed", "stopped") and event.attempt == node.attempt:
                # After an attempt's end, an activity says when the next one starts.
                node.state, node.note = "retrying", f"{activity} ({node.note})"
                return node
            if node.state != "running":
                return None
            node.note = activity
            if activity.startswith(_BEGINNINGS):
                node.beginning = activity
            return node
        if node.state != "running" or node.iteration != event.iteration:
            node.started_at = 0.0
        node.iteration, node.attempt, node.ended_at = event.iteration, event.attempt, at
        node.state, node.note = _state_and_note(event)
        node.beginning = ""
        if node.state == "running":
            node.started_at, node.ended_at = at, 0.0
        return node

    def most_urgent(self, count: int) -> list[NodeProgress]:
        """What runs, what failed, the latest to end and the next to start; in file order."""
        nodes = list(self.nodes.values())
        upcoming = [node for node in nodes if node.state == "pending"][: count // 4]
        next_ids = {node.node_id for node in upcoming}

        def urgency(node: NodeProgress) -> tuple[int, float]:
            if node.node_id in next_ids:
                return _RANK_OF_NEXT_TO_START, 0
            return _RANKS.get(node.state, _RANK_OF_OTHERS), -node.ended_at

        return sorted(nsmallest(count, nodes, key=urgency), key=lambda node: node.position)

    def counts(self) -> str:
        states = Counter(node.state for node in self.nodes.values())
        return ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))

    def _node(self, node_id: str) -> NodeProgress:
        if node_id not in self.nodes:
            outer = self.nodes.get(top_level_id(node_id, self.nodes))
            place = outer.position[0] if outer else len(self.nodes)
            self.nodes[node_id] = NodeProgress(node_id, (place, len(self.nodes)))
        return self.nodes[node_id]

    def _start_over(self, at: float) -> None:
        self.started_at = at
        for node_id, node in self.nodes.items():
            if node.state == "completed":
                node.note = "restored"
            else:
                self.nodes[node_id] = NodeProgress(node_id, node.position)


def _state_and_note(event: Event) -> tuple[str, str]:
    match event.WhichOneof("payload"):
        case "node_started" if event.node_started.kind in WAITING_KINDS:
            return "waiting", ""
        case "node_started":
            return "running", f"{event.node_started.provider} {event.node_started.model}".strip()
        case "node_failed":
            waits = waits_for_provider(event.node_failed.resume_state)
            return "waiting" if waits else "failed", event.node_failed.error
        case "node_skipped":
            return "skipped", event.node_skipped.reason
        case "node_stopped":
            reason = STOP_REASONS.get(event.node_stopped.reason, "")
            state = reason if reason == "superseded" else "stopped"
            return state, event.node_stopped.detail or reason
    return "completed", ""
