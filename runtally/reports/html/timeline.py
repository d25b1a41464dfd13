"""A run's attempts over time. The waits between invocations are cut out of the axis."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from google.protobuf.timestamp_pb2 import Timestamp

from runtally.reports import figures
from runtally.reports.run_view import STOP_REASONS, STOPPED_STATES, RunView, call_usage
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import CALL_STATE_NOT_SENT

LEFT, RIGHT = 132, 1072
_GAP = 14
_ROWS_HEIGHT = 320
_MOST_LABELLED_ROWS = 40


def seconds(time: Timestamp) -> float:
    return time.seconds + time.nanos / 1e9


@dataclass
class Period:
    """One invocation, or several that overlap."""

    first: int
    last: int
    start: float
    end: float
    x: float = LEFT
    width: float = 0

    @property
    def label(self) -> str:
        numbers = str(self.first) if self.first == self.last else f"{self.first} to {self.last}"
        if self.width < 150:
            return numbers if self.width > 8 * len(numbers) else ""
        return f"invocation {numbers} · {figures.duration(self.end - self.start)}"


class TimeAxis:
    def __init__(self, events: Sequence[Event]) -> None:
        spans: dict[int, Period] = {}
        for event in events:
            at, number = seconds(event.time), event.invocation
            span = spans.setdefault(number, Period(number, number, at, at))
            span.start, span.end = min(span.start, at), max(span.end, at)
        self.ends = {number: span.end for number, span in spans.items()}
        self.periods: list[Period] = []
        for span in sorted(spans.values(), key=lambda span: span.start):
            if self.periods and span.start < (previous := self.periods[-1]).end:
                previous.end, previous.last = max(previous.end, span.end), span.last
            else:
                self.periods.append(span)
        self._share_out_width()

    def x(self, at: float, invocation: int = 0) -> float:
        """`invocation` decides where one ends in the instant that the next starts."""
        index = max(0, bisect_right(self.periods, at, key=lambda period: period.start) - 1)
        while index and 0 < invocation < self.periods[index].first:
            if self.periods[index - 1].end < at:
                break
            index -= 1
        period = self.periods[index]
        share = (at - period.start) / (period.end - period.start or 1)
        return round(period.x + period.width * min(1, max(0, share)), 1)

    def _share_out_width(self) -> None:
        count = len(self.periods) or 1
        gap = min(_GAP, 100 / count)
        room = RIGHT - LEFT - gap * (count - 1)
        busy = sum(period.end - period.start for period in self.periods)
        x: float = LEFT
        for period in self.periods:
            # A tenth is shared equally, so that the shortest invocation can still be seen.
            share = (period.end - period.start) / busy if busy else 1 / count
            period.x, period.width = round(x, 1), round(room * (0.1 / count + 0.9 * share), 1)
            x += period.width + gap


@dataclass
class Attempt:
    first: Event
    number: int
    end: float
    state: str
    reason: str = ""


@dataclass(frozen=True)
class Bar:
    x: float
    y: float
    width: float
    state: str
    lower_bound: bool
    tip: str
    cost: str


@dataclass(frozen=True)
class Timeline:
    bars: list[Bar]
    # Each node's name and height. Empty if there are too many to read.
    labels: list[tuple[str, float]]
    bar_height: float
    height: float


def attempts_of(events: Sequence[Event], axis: TimeAxis, live_invocation: int) -> list[Attempt]:
    attempts: list[Attempt] = []
    unended: dict[tuple[int, str, str], Attempt] = {}
    counts: Counter[tuple[int, str, str]] = Counter()
    for event in events:
        kind = event.WhichOneof("payload")
        if kind not in ("node_started", "node_completed", "node_failed", "node_stopped"):
            continue
        key = event.invocation, event.node_id, event.iteration
        if kind == "node_started" or key not in unended:
            counts[key] += 1
            state = "running" if event.invocation == live_invocation else "uncertain"
            unended[key] = Attempt(event, event.attempt or counts[key], axis.ends[key[0]], state)
            attempts.append(unended[key])
        if kind != "node_started":
            attempt = unended.pop(key)
            attempt.end, attempt.state = seconds(event.time), kind.removeprefix("node_")
            if kind == "node_stopped":
                attempt.state = STOPPED_STATES.get(event.node_stopped.reason, "uncertain")
                attempt.reason = STOP_REASONS.get(event.node_stopped.reason, "")
    for attempt in unended.values():
        if attempt.first.node_started.spends_nothing and attempt.state == "uncertain":
            attempt.state = "paused"
    return attempts


def timeline(view: RunView, events: Sequence[Event], axis: TimeAxis) -> Timeline:
    live = view.run.invocation if view.status in ("running", "unknown") else 0
    attempts = attempts_of(events, axis, live)
    node_ids = dict.fromkeys(attempt.first.node_id for attempt in attempts)
    labelled = len(node_ids) <= _MOST_LABELLED_ROWS
    step = 26 if labelled else _ROWS_HEIGHT / len(node_ids)
    tops = {node_id: round(32 + row * step, 1) for row, node_id in enumerate(node_ids)}
    calls = {
        (call.invocation, call.node_id, call.iteration, call.attempt): call
        for call in view.calls
        if call.run_id == view.run.run_id
    }
    bars = []
    for attempt in attempts:
        event = attempt.first
        start = seconds(event.time)
        x = axis.x(start, event.invocation)
        width = max(3, round(axis.x(attempt.end, event.invocation) - x, 1))
        call = calls.get((event.invocation, event.node_id, event.iteration, attempt.number))
        usage = call_usage(call) if call else None
        tip = [
            f"{event.node_id}{event.iteration and f' [{event.iteration}]'}",
            f"attempt {attempt.number}: {attempt.reason or attempt.state}",
            figures.duration(max(0, attempt.end - start)),
        ]
        spent = call is not None and call.state != CALL_STATE_NOT_SENT
        bars.append(
            Bar(
                x,
                tops[event.node_id],
                width,
                attempt.state,
                spent and not figures.is_exact(usage),
                "\n".join([*tip, figures.usage_line(usage)] if spent else tip),
                figures.cost(usage) if spent and labelled else "",
            )
        )
    # Where bars overlap, what went wrong is on top.
    bars.sort(key=lambda bar: bar.state != "completed" or bar.lower_bound)
    labels = list(tops.items()) if labelled else []
    return Timeline(bars, labels, 18 if labelled else max(2, step - 1), 40 + step * len(node_ids))
