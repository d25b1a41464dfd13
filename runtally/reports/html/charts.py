"""The geometry of the charts of cost, in percent of their width and height."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from itertools import islice

from runtally.reports import figures
from runtally.reports.html.timeline import TimeAxis
from runtally.reports.run_times import seconds
from runtally.reports.run_view import RunView, call_usage
from runtally.reports.tables import NO_KEY
from runtally_api.accounting.v1.spend_pb2 import SpendRow
from runtally_api.accounting.v1.usage_pb2 import (
    CALL_STATE_NOT_SENT,
    CALL_STATE_RUNNING,
    Call,
    Totals,
)

PERIODS = ("day", "week", "month")
MOST_BARS = 10
_MOST_LABELS = 8


class CostAxis:
    """From zero to a round amount."""

    def __init__(self, highest: Decimal) -> None:
        highest = highest or Decimal(1)
        unit = Decimal(1).scaleb(highest.adjusted() - 1)
        step = next(unit * size for size in (2, 5, 10, 20, 25) if unit * size * 4 >= highest)
        amounts = [step * n for n in range(5) if step * (n - 1) < highest]
        self._top = amounts[-1]
        self.ticks = [(figures.dollars(amount), self.y(amount)) for amount in amounts]

    def y(self, amount: Decimal) -> float:
        return round(100 - 100 * float(amount / self._top), 2)


@dataclass(frozen=True)
class Stretch:
    line: str
    area: str
    lower_bound: bool


@dataclass(frozen=True)
class CumulativeCost:
    axis: CostAxis
    stretches: list[Stretch]
    end_y: float


def cumulative_cost(view: RunView, time: TimeAxis) -> CumulativeCost | None:
    """Rises as each call ends. From the first call that may be short, it is a lower bound."""
    total = figures.cost_of(view.usage)
    if not total or not time.periods:
        return None

    def x_of(call: Call) -> float:
        if call.state == CALL_STATE_RUNNING:
            return 100
        at = seconds(call.ended_at if call.HasField("ended_at") else call.started_at)
        return time.x(at, call.invocation if call.run_id == view.run.run_id else 0)

    steps = [(x_of(c), call_usage(c)) for c in view.calls if c.state != CALL_STATE_NOT_SENT]
    steps.sort(key=lambda step: step[0])
    # If no call explains why the total is short, no part of the line is known to be exact.
    unexplained = not figures.is_exact(view.usage) and all(figures.is_exact(u) for _, u in steps)
    short = bool(view.missing_events) or unexplained
    axis, spent = CostAxis(total), Decimal()
    stretches = []
    from_x: float = 0
    from_y: float = 100
    heights: dict[float, float] = {}
    for x, usage in steps:
        if not short and not figures.is_exact(usage):
            stretches.append(_stretch(from_x, from_y, heights, x, lower_bound=False))
            short, from_x, from_y, heights = True, x, axis.y(spent), {}
        spent += figures.cost_of(usage) or 0
        heights[x] = axis.y(spent)
    stretches.append(_stretch(from_x, from_y, heights, 100, lower_bound=short))
    return CumulativeCost(axis, stretches, axis.y(total))


def _stretch(
    x: float, y: float, heights: dict[float, float], to_x: float, *, lower_bound: bool
) -> Stretch:
    line = f"M{x} {y}{''.join(f'H{at}V{height}' for at, height in heights.items())}H{to_x}"
    return Stretch(line, f"{line}V100H{x}Z", lower_bound)


@dataclass(frozen=True)
class RankedBar:
    label: str
    usage: Totals
    percent: float
    link: str | None


def ranked_bars(dearest: Iterable[tuple[str, Totals, str | None]]) -> list[RankedBar]:
    """The first few of `dearest`, as long as they cost. An unknown cost gets a stub."""
    spenders = list(
        islice((item for item in dearest if figures.exact_cost(item[1]) != 0), MOST_BARS)
    )
    costs = [figures.cost_of(usage) or Decimal() for _, usage, _ in spenders]
    longest = max(costs, default=0) or 1
    return [
        RankedBar(label or NO_KEY, usage, max(1, round(float(100 * cost / longest), 1)), link)
        for (label, usage, link), cost in zip(spenders, costs, strict=True)
    ]


@dataclass(frozen=True)
class Column:
    row: SpendRow
    x: float
    y: float
    waste_y: float


@dataclass(frozen=True)
class CostByPeriod:
    axis: CostAxis
    columns: list[Column]
    column_width: float
    labels: list[tuple[str, float]]


def cost_by_period(period: str, rows: Sequence[SpendRow]) -> CostByPeriod | None:
    """A column for each day, week or month, at its place in the calendar."""
    numbered = {_number(period, row.key): row for row in rows if row.key}
    if not numbered:
        return None
    first = min(numbered)
    count = max(numbered) - first + 1
    slot = 100 / count
    width = max(0.15, min(8, slot * 0.72))
    axis = CostAxis(max(figures.cost_of(row.usage) or Decimal() for row in numbered.values()))

    def middle(number: int) -> float:
        return round(slot * (number - first + 0.5), 2)

    columns = [
        Column(
            row,
            round(middle(number) - width / 2, 2),
            min(99, axis.y(figures.cost_of(row.usage) or Decimal())),
            axis.y(figures.cost_of(row.waste.total) or Decimal()),
        )
        for number, row in numbered.items()
    ]
    marked = range(first, first + count, -(-count // _MOST_LABELS))
    labels = [(_label(period, number), middle(number)) for number in marked]
    return CostByPeriod(axis, columns, round(width, 2), labels)


def _number(period: str, key: str) -> int:
    """Periods that follow each other have numbers that do."""
    if period == "month":
        return int(key[:4]) * 12 + int(key[5:]) - 1
    return date.fromisoformat(key).toordinal() // (7 if period == "week" else 1)


def _label(period: str, number: int) -> str:
    if period == "month":
        return f"{date(number // 12, number % 12 + 1, 1):%b %Y}"
    day = date.fromordinal(number * 7 + 1 if period == "week" else number)
    return f"{day:%b} {day.day}"
