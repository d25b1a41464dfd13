"""The one place that formats a figure, so that no view can show a lower bound unmarked."""

from decimal import ROUND_DOWN, ROUND_HALF_UP, Decimal
from typing import Any, Literal

from runtally_api.accounting.v1.usage_pb2 import Totals

Leg = Literal[
    "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens"
]
LEGS: tuple[Leg, ...] = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
UNKNOWN = "unknown"
PARTIAL = "PARTIAL"
AT_LEAST = "≥"
LIST_PRICES = "Costs are list-price equivalents, which a subscription does not pay."
LEGEND = f"{AT_LEAST} and {PARTIAL} mark a lower bound: more may have been spent."


def count_of(totals: Totals | None, leg: Leg) -> int | None:
    return getattr(totals, leg) if totals is not None and totals.HasField(leg) else None


def cost_of(totals: Totals | None) -> Decimal | None:
    return Decimal(totals.cost_usd) if totals is not None and totals.HasField("cost_usd") else None


def is_exact(totals: Totals | None) -> bool:
    return totals is not None and totals.complete and totals.cost_complete


def exact_cost(totals: Totals) -> Decimal | None:
    return cost_of(totals) if is_exact(totals) else None


def totals_json(totals: Totals | None) -> dict[str, Any] | None:
    if totals is None:
        return None
    figures: dict[str, Any] = dict.fromkeys((*LEGS, "cost_usd"))
    figures["complete"] = figures["cost_complete"] = False
    for field, value in totals.ListFields():
        figures[field.name] = value
    return figures


def dollars(amount: Decimal, *, exact: bool = True) -> str:
    """Never fewer than three significant digits. A lower bound rounds down."""
    places = 2 if abs(amount) >= 10 else max(4, 2 - amount.adjusted()) if amount else 2
    step = Decimal(1).scaleb(-places)
    rounded = (amount / step).to_integral_value(ROUND_HALF_UP if exact else ROUND_DOWN) * step
    whole, _, fraction = f"{abs(rounded):,f}".partition(".")
    return (
        f"{'' if exact else AT_LEAST}{'-' if amount < 0 else ''}${whole}.{fraction.rstrip('0'):0<2}"
    )


def cost(totals: Totals | None) -> str:
    amount = cost_of(totals)
    return UNKNOWN if amount is None else dollars(amount, exact=is_exact(totals))


def tokens(totals: Totals | None, leg: Leg) -> str:
    count = count_of(totals, leg)
    if totals is None or count is None:
        return UNKNOWN
    return f"{'' if totals.complete else AT_LEAST}{count:,}"


def mark(totals: Totals | None) -> str:
    return "" if is_exact(totals) else PARTIAL


def marked_cost(totals: Totals | None) -> str:
    return f"{cost(totals)} {mark(totals)}".rstrip()


def usage_line(totals: Totals | None) -> str:
    """Such as "100 in / 10 out, $0.00045" or "≥40 in / ≥4 out, ≥$0.00018 PARTIAL"."""
    if totals is None or not totals.HasField("input_tokens"):
        counts = f"usage {UNKNOWN}"
    else:
        counts = f"{tokens(totals, 'input_tokens')} in / {tokens(totals, 'output_tokens')} out"
    price = f"cost {UNKNOWN}" if cost_of(totals) is None else cost(totals)
    return f"{counts}, {price} {mark(totals)}".rstrip()


class Ratio:
    """One figure over another. If either is a lower bound the truth may lie on either side."""

    def __init__(self, part: Decimal | int | None, whole: Decimal | int | None, exact: bool):
        self.value = None if part is None or not whole else Decimal(part) / Decimal(whole)
        self.exact = exact
        self._of_nothing = exact and whole == 0

    def __str__(self) -> str:
        if self.value is None:
            return "n/a" if self._of_nothing else UNKNOWN
        percent = "<0.1%" if 0 < self.value < Decimal("0.001") else f"{self.value:.1%}"
        return percent if self.exact else f"{percent} {PARTIAL}"

    def json(self) -> dict[str, Any]:
        value = None if self.value is None else round(float(self.value), 6)
        return {"value": value, "complete": self.exact}


def cost_share(part: Totals, whole: Totals) -> Ratio:
    return Ratio(cost_of(part), cost_of(whole), is_exact(part) and is_exact(whole))


def cache_hit_rate(totals: Totals) -> Ratio:
    """The share of input that was read from a cache."""
    reads, inputs = count_of(totals, "cache_read_tokens"), count_of(totals, "input_tokens")
    return Ratio(reads, inputs, totals.complete)


def counted(number: int, thing: str) -> str:
    """Such as "1 file" or "2,000 files"."""
    return f"{number:,} {thing}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {rest:02} s"
