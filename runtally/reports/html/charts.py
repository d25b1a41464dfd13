"""The geometry of the charts of cost. Figures for people come from `figures`, never from here."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

from runtally.reports import figures
from runtally.reports.html.timeline import LEFT, RIGHT, TimeAxis, seconds
from runtally.reports.run_view import RunView, call_usage
from runtally.reports.tables import NO_KEY
from runtally_api.accounting.v1.spend_pb2 import SpendRow
from runtally_api.accounting.v1.usage_pb2 import CALL_STATE_NOT_SENT, Totals

TOP, BOTTOM = 40, 190
DAYS_LEFT = 76
MOST_BARS = 10
_HALF_LABEL = 30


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
        return round(BOTTOM - (BOTTOM - TOP) * float(amount / self._top), 1)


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
    steps = [
        (
            time.x(
                seconds(call.ended_at if call.HasField("ended_at") else call.started_at),
                call.invocation if call.run_id == view.run.run_id else 0,
            ),
            call_usage(call),
        )
        for call in view.calls
        if call.state != CALL_STATE_NOT_SENT
    ]
    steps.sort(key=lambda step: step[0])
    # If no call explains why the total is short, no part of the line is known to be exact.
    unexplained = not figures.is_exact(view.usage) and all(figures.is_exact(u) for _, u in steps)
    short = bool(view.missing_events) or unexplained
    axis, spent = CostAxis(total), Decimal()
    stretches = []
    from_x: float = LEFT
    from_y: float = BOTTOM
    heights: dict[float, float] = {}
    for x, usage in steps:
        if not short and not figures.is_exact(usage):
            stretches.append(_stretch(from_x, from_y, heights, x, lower_bound=False))
            short, from_x, from_y, heights = True, x, axis.y(spent), {}
        spent += figures.cost_of(usage) or 0
        heights[x] = axis.y(spent)
    stretches.append(_stretch(from_x, from_y, heights, RIGHT, lower_bound=short))
    return CumulativeCost(axis, stretches, axis.y(total))


def _stretch(
    x: float, y: float, heights: dict[float, float], to_x: float, *, lower_bound: bool
) -> Stretch:
    line = f"M{x} {y}{''.join(f'H{at}V{height}' for at, height in heights.items())}H{to_x}"
    return Stretch(line, f"{line}V{BOTTOM}H{x}Z", lower_bound)


@dataclass(frozen=True)
class RankedBar:
    label: str
    usage: Totals
    percent: float


def ranked_bars(dearest: Sequence[tuple[str, Totals]]) -> list[RankedBar]:
    """The first few of `dearest`, as long as they cost. An unknown cost gets a stub."""
    spenders = [item for item in dearest if figures.exact_cost(item[1]) != 0][:MOST_BARS]
    costs = [figures.cost_of(usage) or Decimal() for _, usage in spenders]
    longest = max(costs, default=0) or 1
    return [
        RankedBar(label or NO_KEY, usage, max(1, round(float(100 * cost / longest), 1)))
        for (label, usage), cost in zip(spenders, costs, strict=True)
    ]


@dataclass(frozen=True)
class DayColumn:
    row: SpendRow
    x: float
    y: float
    waste_y: float


@dataclass(frozen=True)
class DailyCost:
    axis: CostAxis
    columns: list[DayColumn]
    column_width: float
    labels: list[tuple[str, float]]


def daily_cost(rows: Sequence[SpendRow]) -> DailyCost | None:
    """A column for each day, at its place in the calendar."""
    days = {date.fromisoformat(row.key): row for row in rows if row.key}
    if not days:
        return None
    first = min(days)
    count = (max(days) - first).days + 1
    slot = (RIGHT - DAYS_LEFT) / count
    width = max(1, min(56, slot * 0.72))
    axis = CostAxis(max(figures.cost_of(row.usage) or Decimal() for row in days.values()))

    def middle(day: date) -> float:
        return round(DAYS_LEFT + slot * ((day - first).days + 0.5), 1)

    columns = [
        DayColumn(
            row,
            round(middle(day) - width / 2, 1),
            min(BOTTOM - 2, axis.y(figures.cost_of(row.usage) or Decimal())),
            axis.y(figures.cost_of(row.waste.total) or Decimal()),
        )
        for day, row in days.items()
    ]
    marked = (first + timedelta(offset) for offset in range(0, count, -(-count // 8)))
    labels = [(str(day), middle(day)) for day in marked if middle(day) < RIGHT - _HALF_LABEL]
    return DailyCost(axis, columns, round(width, 1), labels)
