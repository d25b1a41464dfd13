"""A run as a tree: its nodes, and inside them iterations, items and sub-runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from runtally.reports import figures
from runtally.reports.history import Attempt, History
from runtally.reports.run_times import seconds
from runtally.reports.run_view import (
    NOTHING_KNOWN,
    NOTHING_SPENT,
    RunView,
    add_totals,
    call_usage,
    implied_graph,
    short_id,
    top_level_id,
)
from runtally_api.accounting.v1.accounting_pb2 import RecordedRun
from runtally_api.accounting.v1.usage_pb2 import CALL_STATE_NOT_SENT, Totals

# The state of several parts together is the first of these that any of them has.
_BY_URGENCY = ("running", "paused", "failed", "uncertain", "completed", "superseded")
_REPEATS = ("iteration", "item", "sub-run")


@dataclass(slots=True)
class Part:
    """A node, an iteration of a loop, an item of a fan-out, or a sub-run."""

    name: str
    kind: str
    state: str
    usage: Totals
    # Each with what it spent, if it is a call.
    attempts: list[tuple[Attempt, Totals | None]]
    parts: list["Part"] = field(default_factory=list)
    # Empty outside sub-runs.
    run_id: str = ""
    node_id: str = ""
    iteration: str = ""

    @property
    def seconds(self) -> float:
        return sum(attempt.end - attempt.start for attempt, _ in self.attempts)

    @property
    def repeats(self) -> list["Part"]:
        return [part for part in self.parts if part.kind in _REPEATS]

    @property
    def failed_parts(self) -> int:
        return sum(part.state == "failed" for part in self.repeats)

    @property
    def hides_failure(self) -> bool:
        """It completed, though something inside it did not."""
        return self.state == "completed" and any(
            part.state == "failed" or part.hides_failure for part in self.parts
        )

    @property
    def shown_state(self) -> str:
        return "mixed" if self.hides_failure else self.state

    @property
    def interest(self) -> tuple[bool, bool, float, float]:
        """Where not all can be shown, the highest are."""
        cost = float(self.usage.cost_usd or 0)
        return self.state != "completed" or self.hides_failure, bool(self.parts), cost, self.seconds

    @property
    def remark(self) -> str:
        """Such as "6 of 20 failed", "3 iterations" or "2 attempts"."""
        repeats = self.repeats
        if self.failed_parts and len(repeats) > 1:
            return f"{self.failed_parts:,} of {len(repeats):,} failed"
        if self.hides_failure:
            return "a part failed"
        if repeats:
            return figures.counted(len(repeats), repeats[0].kind)
        tries = sum(attempt.state != "paused" for attempt, _ in self.attempts)
        return f"{tries} attempts" if tries > 1 and not self.parts else ""


@dataclass(frozen=True)
class Failure:
    place: str
    # None if an invocation failed without a failed attempt, as at a budget.
    part: Part | None
    when: str
    reason: str

    @property
    def outcome(self) -> str:
        return "completed later" if self.part and self.part.state == "completed" else ""


class Outline:
    def __init__(self, view: RunView, history: History) -> None:
        self.view, self.history = view, history
        self._is_live = view.status in ("running", "unknown")
        self._spent = {
            (call.run_id, call.node_id, call.iteration, call.invocation, call.attempt): (
                call_usage(call) or NOTHING_KNOWN
            )
            for call in view.calls
            if call.state != CALL_STATE_NOT_SENT
        }
        self.parts = self._parts_of(history, "", view.run.invocation)
        self.nodes = {part.node_id: part for part in self.parts if part.node_id in view.nodes}
        for node_id, part in self.nodes.items():
            node = view.nodes[node_id]
            part.state, part.usage, part.kind = node.state, node.usage, node.node.kind or part.kind

    def shown_state(self, node_id: str) -> str:
        part = self.nodes.get(node_id)
        return part.shown_state if part else self.view.nodes[node_id].state

    def walk(self) -> Iterator[tuple[str, Part]]:
        """Each part, with a name that says where it is."""
        return _walk(self.parts, "")

    def calls(self) -> list[tuple[str, Part, Totals]]:
        """The dearest first."""
        calls = [
            (f"{place}, {_when(attempt)}" if len(part.attempts) > 1 else place, part, usage)
            for place, part in self.walk()
            for attempt, usage in part.attempts
            if usage is not None
        ]
        return sorted(calls, key=lambda call: -(figures.cost_of(call[2]) or 0))

    def failures(self) -> list[Failure]:
        """Every failure, whatever came of it later. One that only passes on another is left out."""
        failures = [
            Failure(place, part, _when(attempt), attempt.reason)
            for place, part in self.walk()
            for attempt, _ in part.attempts
            if attempt.state == "failed" and attempt.reason and not _passes_on(part, attempt)
        ]
        explained = {
            attempt.invocation
            for part in self.parts
            for attempt, _ in part.attempts
            if attempt.state == "failed"
        }
        for event in self.history.events:
            ended = event.invocation_ended
            if ended.status == "failed" and ended.error and event.invocation not in explained:
                failures.append(
                    Failure("The run", None, f"invocation {event.invocation}", ended.error)
                )
        return failures

    def _parts_of(self, history: History, run_id: str, invocation: int) -> list[Part]:
        top = {n.node_id for n in implied_graph(history.events)} if run_id else self.view.nodes
        attempts = history.attempts(invocation if self._is_live else 0)
        by_node: dict[str, list[Attempt]] = defaultdict(list)
        for attempt in attempts:
            by_node[top_level_id(attempt.node_id, top)].append(attempt)
        nodes = {node_id: self._node(node_id, each, run_id) for node_id, each in by_node.items()}
        unattached: list[Part] = []
        for run, inner in history.sub_runs:
            node = nodes.get(top_level_id(run.parent_node_id, top))
            (node.parts if node else unattached).append(self._sub_run(run, inner))
        for node in nodes.values():
            if node.parts:
                own = [usage for _, usage in node.attempts]
                node.usage = self._sum([*own, *(part.usage for part in node.parts)])
        return [*nodes.values(), *unattached]

    def _node(self, node_id: str, attempts: Sequence[Attempt], run_id: str) -> Part:
        grouped: dict[tuple[str, str], list[Attempt]] = defaultdict(list)
        for attempt in attempts:
            grouped[attempt.node_id, attempt.iteration].append(attempt)
        own = grouped.pop((node_id, ""), None)
        node = self._leaf(node_id, own or [_spanning(attempts, node_id)], run_id)
        rounds: dict[str, list[Part]] = defaultdict(list)
        for (inner_id, iteration), each in grouped.items():
            name = inner_id.removeprefix(node_id).lstrip(".:") or node_id
            outer, _, nested = iteration.partition(".")
            leaf = self._leaf(f"{name} [{nested}]" if nested else name, each, run_id)
            rounds[outer].append(leaf)
        node.parts += rounds.pop("", [])
        word = "item" if node.kind == "include" else "iteration"
        for number, parts in rounds.items():
            if len(parts) == 1 and parts[0].node_id == node_id:
                (round_,) = parts
                round_.name, round_.kind = f"{word} {number}", word
            else:
                span = _spanning([part.attempts[-1][0] for part in parts], node_id)
                usage = self._sum(part.usage for part in parts)
                round_ = Part(f"{word} {number}", word, span.state, usage, [(span, None)], parts)
            node.parts.append(round_)
        return node

    def _leaf(self, name: str, attempts: Sequence[Attempt], run_id: str) -> Part:
        owner, last = run_id or self.view.run.run_id, attempts[-1]
        spent = [
            self._spent.get((owner, each.node_id, each.iteration, each.invocation, each.number))
            for each in attempts
        ]
        pairs = list(zip(attempts, spent, strict=True))
        usage = self._sum(spent)
        return Part(
            name, last.kind, last.state, usage, pairs, [], run_id, last.node_id, last.iteration
        )

    def _sub_run(self, run: RecordedRun, history: History) -> Part:
        state = run.status or ("running" if self._is_live else "uncertain")
        if state not in (*_BY_URGENCY, "cancelled", "pending"):
            state = "unknown"
        end = (history.now if state == "running" else None) or seconds(run.updated_at)
        spans = history.spans() or {run.invocation: (seconds(run.started_at), end)}
        invocations = [
            Attempt("", "", number, 1, "", *span, "paused") for number, span in spans.items()
        ]
        # The event has all of the error, and the list of runs only a part.
        error = history.events[-1].invocation_ended.error if history.events else ""
        invocations[-1].state, invocations[-1].reason = state, error or run.error
        return Part(
            f"{run.workflow} {short_id(run.run_id)}".strip(),
            "sub-run",
            state,
            run.usage,
            [(each, None) for each in invocations],
            self._parts_of(history, run.run_id, 0 if run.status else run.invocation),
            run.run_id,
        )

    def _sum(self, usages: Iterable[Totals | None]) -> Totals:
        known = [usage for usage in usages if usage is not None and usage is not NOTHING_SPENT]
        if self.view.missing_events:
            known.append(NOTHING_KNOWN)
        return add_totals(known) if known else NOTHING_SPENT


def _spanning(attempts: Sequence[Attempt], node_id: str) -> Attempt:
    """One that stands for several. It is no call, so it has no number."""
    start, end = min(each.start for each in attempts), max(each.end for each in attempts)
    state = min((each.state for each in attempts), key=_BY_URGENCY.index)
    return Attempt(node_id, "", attempts[0].invocation, 0, "", start, end, state)


def _walk(parts: Sequence[Part], above: str) -> Iterator[tuple[str, Part]]:
    for part in parts:
        yield above + part.name, part
        yield from _walk(part.parts, f"{above}{part.name} / ")


def _when(attempt: Attempt) -> str:
    invocation = f" of invocation {attempt.invocation}" if attempt.invocation > 1 else ""
    return f"attempt {attempt.number}{invocation}"


def _passes_on(part: Part, failed: Attempt) -> bool:
    return any(
        attempt.state == "failed" and attempt.reason and attempt.reason[-200:] in failed.reason
        for _, inner in _walk(part.parts, "")
        for attempt, _ in inner.attempts
    )
