"""A sum of usage that can be added to and taken from, and the Totals that it stands for."""

from collections.abc import Iterable
from enum import IntEnum
from operator import neg
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from accounting_service.ledger.money import format_usd
from runtally_api.accounting.v1.usage_pb2 import Totals

K = TypeVar("K")

_MAX_INT64 = 2**63 - 1


class Stored(Struct, array_like=True, omit_defaults=True, gc=False):
    """A value that is stored as an array. Add fields only at the end, and with a default."""


class Sum(Stored):
    """Never changed in place. What is known or short is a count, so that it can be taken back."""

    # Valid reports, and how many of them have a cost.
    reports: int = 0
    priced: int = 0
    input: int = 0
    output: int = 0
    cost: int = 0
    # Reasons why more may have been spent.
    short: int = 0
    # Reports whose model, or one of whose legs, has no price.
    unpriced: int = 0
    # Reports whose exact rate is not known, or that carry other fees.
    roughly_priced: int = 0
    cache_read: int = 0
    cache_read_reports: int = 0
    cache_write: int = 0
    cache_write_reports: int = 0
    reasoning: int = 0
    reasoning_reports: int = 0

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(
            self.reports + other.reports,
            self.priced + other.priced,
            self.input + other.input,
            self.output + other.output,
            self.cost + other.cost,
            self.short + other.short,
            self.unpriced + other.unpriced,
            self.roughly_priced + other.roughly_priced,
            self.cache_read + other.cache_read,
            self.cache_read_reports + other.cache_read_reports,
            self.cache_write + other.cache_write,
            self.cache_write_reports + other.cache_write_reports,
            self.reasoning + other.reasoning,
            self.reasoning_reports + other.reasoning_reports,
        )

    def __neg__(self) -> "Sum":
        return Sum(*map(neg, astuple(self)))


NOTHING = Sum()
UNKNOWN = Sum(short=1)


class Fate(IntEnum):
    """What became of the work that usage paid for."""

    # Still running, or not known.
    OPEN = 0
    COMPLETED = 1
    REPEATED = 2
    FAILED = 3
    SUPERSEDED = 4


def total_of(sums: Iterable[Sum]) -> Sum:
    parts = list(sums)
    if len(parts) == 1:
        return parts[0]
    return Sum(*map(sum, zip(*map(astuple, parts), strict=True)))


def add_to(sums: dict[K, Sum], key: K, amount: Sum) -> None:
    known = sums.get(key)
    sums[key] = amount if known is None else known + amount


def without_zeros(sums: dict[K, Sum]) -> dict[K, Sum]:
    return {key: amount for key, amount in sums.items() if amount != NOTHING}


def to_totals(amount: Sum) -> Totals:
    # A count too large for the message is cut down, which makes it a lower bound.
    complete = not amount.short and max(amount.input, amount.output) <= _MAX_INT64
    cost_complete = complete and not amount.unpriced and not amount.roughly_priced
    totals = Totals(complete=complete, cost_complete=cost_complete)
    if amount.reports or complete:
        totals.input_tokens = min(amount.input, _MAX_INT64)
        totals.output_tokens = min(amount.output, _MAX_INT64)
    if amount.priced or cost_complete:
        totals.cost_usd = format_usd(amount.cost)
    if amount.cache_read_reports:
        totals.cache_read_tokens = min(amount.cache_read, _MAX_INT64)
    if amount.cache_write_reports:
        totals.cache_write_tokens = min(amount.cache_write, _MAX_INT64)
    if amount.reasoning_reports:
        totals.reasoning_tokens = min(amount.reasoning, _MAX_INT64)
    return totals
