"""A run's parts over time. Places are percentages of the width, so that any width will do."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from runtally.reports import figures
from runtally.reports.history import Attempt, History
from runtally.reports.outline import Part
from runtally.reports.run_view import add_totals
from runtally_api.accounting.v1.usage_pb2 import Totals

_GAP = 1.5
_NARROWEST_BAR = 0.6
_MOST_ROWS = 40
# Rows open up until the timeline has about this many in all.
_MOST_ROWS_IN_ALL = 400


@dataclass
class Period:
    """One invocation, or several that overlap."""

    first: int
    last: int
    start: float
    end: float
    x: float = 0
    width: float = 0

    @property
    def label(self) -> str:
        return figures.duration(self.end - self.start) if self.width > 20 else ""


class TimeAxis:
    """The waits between invocations are cut out of it."""

    def __init__(self, history: History) -> None:
        self.periods: list[Period] = []
        for number, (start, end) in sorted(history.spans().items(), key=lambda item: item[1][0]):
            if self.periods and start < (previous := self.periods[-1]).end:
                previous.end, previous.last = max(previous.end, end), number
            else:
                self.periods.append(Period(number, number, start, end))
        self.working_seconds = sum(period.end - period.start for period in self.periods)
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
        return round(period.x + period.width * min(1, max(0, share)), 2)

    def _share_out_width(self) -> None:
        count, busy = len(self.periods) or 1, self.working_seconds
        gap = min(_GAP, 10 / count)
        room = 100 - gap * (count - 1)
        x = 0.0
        for period in self.periods:
            # A tenth is shared equally, so that the shortest invocation can still be seen.
            share = (period.end - period.start) / busy if busy else 1 / count
            period.x, period.width = round(x, 2), round(room * (0.1 / count + 0.9 * share), 2)
            x += period.width + gap


@dataclass(frozen=True)
class Bar:
    x: float
    width: float
    state: str
    lower_bound: bool
    tip: str


@dataclass
class Row:
    part: Part
    bars: list[Bar]
    rows: list["Row"]


def timeline(parts: Sequence[Part], axis: TimeAxis) -> list[Row]:
    """Filled level by level, so that a large run loses its deepest details first."""
    rows = _rows(parts, axis)
    queue = list(rows)
    for row in queue:
        if len(queue) < _MOST_ROWS_IN_ALL:
            row.rows = _rows(row.part.parts, axis)
            queue += sorted(row.rows, key=lambda row: row.part.interest, reverse=True)
    return rows


def _rows(parts: Sequence[Part], axis: TimeAxis) -> list[Row]:
    """Of very many, the dull ones share the last row."""
    if len(parts) <= _MOST_ROWS:
        return [Row(part, list(_bars(part, axis)), []) for part in parts]
    ranked = sorted(parts, key=lambda part: part.interest, reverse=True)
    shown, rest = set(map(id, ranked[: _MOST_ROWS - 1])), ranked[_MOST_ROWS - 1 :]
    others = Part(f"{len(rest):,} more", "", "", add_totals([part.usage for part in rest]), [])
    spans = sorted(
        (attempt.state, *_span(part, attempt, axis))
        for part in rest
        for attempt, _ in part.attempts
    )
    rows = _rows([part for part in parts if id(part) in shown], axis)
    return [*rows, Row(others, _merged(spans), [])]


def _span(part: Part, attempt: Attempt, axis: TimeAxis) -> tuple[float, float]:
    invocation = 0 if part.run_id else attempt.invocation
    x = min(axis.x(attempt.start, invocation), 100 - _NARROWEST_BAR)
    return x, round(max(_NARROWEST_BAR, axis.x(attempt.end, invocation) - x), 2)


def _bars(part: Part, axis: TimeAxis) -> Iterable[Bar]:
    for attempt, usage in part.attempts:
        state = "mixed" if attempt.state == "completed" and part.hides_failure else attempt.state
        lower_bound = usage is not None and not figures.is_exact(usage)
        yield Bar(*_span(part, attempt, axis), state, lower_bound, _tip(attempt, usage))


def _tip(attempt: Attempt, usage: Totals | None) -> str:
    tip = f"{attempt.state}, {figures.duration(attempt.end - attempt.start)}"
    return tip if usage is None else f"{tip}\n{figures.usage_line(usage)}"


def _merged(spans: Iterable[tuple[str, float, float]]) -> list[Bar]:
    bars: list[Bar] = []
    for state, x, width in spans:
        if bars and bars[-1].state == state and x <= bars[-1].x + bars[-1].width:
            earlier = bars.pop()
            x, width = earlier.x, round(max(earlier.width, x + width - earlier.x), 2)
        bars.append(Bar(x, width, state, False, state))
    return bars
