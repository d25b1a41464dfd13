"""A model's rates, and what a report costs at them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

from accounting_service.ledger.money import format_usd
from accounting_service.ledger.reports import Report
from accounting_service.ledger.terms import ORDINARY, never_cheaper, with_terms

PER_MILLION = 10**6
STATED_PRICE = 1
STATED_DESCRIPTION = "the cost that the provider stated"


class Rates(NamedTuple):
    """In attodollars per token. A leg whose rate is None has no price."""

    input: int | None = None
    output: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    cache_write_1h: int | None = None
    reasoning: int | None = None


class Tier(NamedTuple):
    # The rates apply to the whole of a response whose input has more tokens than this.
    above: int
    rates: Rates


@dataclass(frozen=True)
class Price:
    source: str
    base: Rates
    # From the lowest.
    tiers: Sequence[Tier] = ()
    per_request: int = 0
    # The response was sold on terms that cost more than this, by an unknown amount.
    is_lower_bound: bool = False

    @cached_property
    def description(self) -> str:
        parts = [f"USD per million: {_describe(self.base)}"]
        parts += [
            f"above {tier.above} input tokens: {_describe(tier.rates)}" for tier in self.tiers
        ]
        if self.per_request:
            parts.append(f"{format_usd(self.per_request)} per request")
        return f"{self.source} ({'; '.join(parts)})"

    @cached_property
    def id(self) -> int:
        return crc32(self.description.encode()) + STATED_PRICE + 1


FREE = Rates(0, 0, 0, 0, 0, 0)
UNBILLED = Price("not billed by the provider", FREE)


def apart_from(price: Price, options: dict[str, str]) -> Price | None:
    """What a price that does not cover these options tells of a response that had them."""
    if not options:
        return price
    return replace(price, is_lower_bound=True) if never_cheaper(options) else None


def set_cost(report: Report, price: Price | None) -> None:
    """Prices a valid report, which must have no cost yet."""
    amount = report.amount
    if price is None:
        # A stated 0 may only mean that someone else sends the bill.
        if report.stated_cost:
            amount.priced, amount.cost, report.price = 1, report.stated_cost, STATED_PRICE
        elif amount.input or amount.output:
            terms = (report.terms or ORDINARY).named
            amount.unpriced, report.unpriced = 1, with_terms(report.model or "(no model)", terms)
        else:
            amount.priced, amount.roughly_priced = 1, int(report.other_fees)
        return

    rates = price.base
    for tier in price.tiers:
        if amount.input > tier.above:
            rates = tier.rates
    rough = report.cache_unknown or report.other_fees or price.is_lower_bound
    if report.remainder:
        split_unknown = amount.cache_write > 0 and report.cache_write_1h is None
        one_hour_may_apply = split_unknown and rates.cache_write_1h not in (None, rates.cache_write)
        rough = rough or rates is not price.base or one_hour_may_apply
        rates = price.base
    elif rates is not price.base:
        report.base_cost = _cost_at(price.base, report)[0] + price.per_request
    cost, unpriced_legs = _cost_at(rates, report)
    amount.priced, amount.cost, amount.roughly_priced = 1, cost + price.per_request, int(rough)
    report.price = price.id
    if unpriced_legs:
        amount.unpriced, report.unpriced = 1, f"{report.model}: {', '.join(unpriced_legs)}"


def _cost_at(rates: Rates, report: Report) -> tuple[int, list[str]]:
    amount = report.amount
    one_hour = report.cache_write_1h or 0
    tokens_by_leg = (
        amount.input - amount.cache_read - amount.cache_write,
        amount.output - amount.reasoning,
        amount.cache_read,
        amount.cache_write - one_hour,
        one_hour,
        amount.reasoning,
    )
    cost = 0
    unpriced_legs = []
    for leg, tokens in enumerate(tokens_by_leg):
        if tokens:
            rate = rates[leg]
            if rate is None:
                unpriced_legs.append(Rates._fields[leg])
            else:
                cost += tokens * rate
    return cost, unpriced_legs


def _describe(rates: Rates) -> str:
    return ", ".join(
        f"{leg} {format_usd(rate * PER_MILLION)}"
        for leg, rate in rates._asdict().items()
        if rate is not None and (leg != "reasoning" or rate != rates.output)
    )
