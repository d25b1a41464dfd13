"""List prices from genai-prices, as rates that are cheap to apply. Slow to import."""

import re
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from functools import lru_cache

import genai_prices
from genai_prices import data_snapshot, types

from accounting_service.ledger.money import from_usd
from accounting_service.prices.rates import PER_MILLION, Price, Rates, Tier

_MONTH = r"(?:0[1-9]|1[0-2])"
_DAY = r"(?:0[1-9]|[12]\d|3[01])"
# What makers put after a model's name for a snapshot of it.
_SNAPSHOT = re.compile(
    rf"""(?:-preview|-exp)?[-@](?:
        latest | 00\d | 20\d\d-?{_MONTH}-?{_DAY} | {_MONTH}-?{_DAY} | {_MONTH}-20\d\d | 2\d{_MONTH}
    )$""",
    re.VERBOSE,
)

# genai-prices keeps its prices for the life of the process, and they cannot be hashed.
_converted: dict[tuple[str, int], Price] = {}


def list_price(model: str, time: datetime) -> Price | None:
    found = _find(model.lower().removesuffix("[1m]"))
    if found is None:
        return None
    provider, info = found
    source = f"genai-prices {genai_prices.__version__}: {provider.id}/{info.id}"
    prices = info.get_prices(time)
    key = (source, id(prices))
    if key not in _converted:
        _converted[key] = _convert(source, prices)
    return _converted[key]


@lru_cache(maxsize=4096)
def _find(model: str) -> tuple[types.Provider, types.ModelInfo] | None:
    """genai-prices matches by prefix, which would give `m-5-mini` the price of `m-5`."""
    providers = data_snapshot.get_snapshot().providers
    # Its own look-up remembers every name that it is asked, without a bound.
    provider = next((p for p in providers if p.model_match and p.model_match.is_match(model)), None)
    info = provider.find_model(model, all_providers=providers) if provider else None
    if provider is None or info is None:
        return None
    names = {info.id.lower(), *_names_in(info.match)}
    return (provider, info) if model in names or _SNAPSHOT.sub("", model) in names else None


def _names_in(clause: object) -> Iterator[str]:
    match clause:
        case types.ClauseOr(or_=clauses) | types.ClauseAnd(and_=clauses):
            for each in clauses:
                yield from _names_in(each)
        case (
            types.ClauseEquals(equals=name)
            | types.ClauseStartsWith(starts_with=name)
            | types.ClauseContains(contains=name)
        ):
            yield name.lower()


def _convert(source: str, prices: types.ModelPrice) -> Price:
    listed = {key: value for key, value in vars(prices).items() if value is not None}
    if not listed:
        return Price(source, Rates(0, 0, 0, 0, 0, 0))
    thresholds = {
        tier.start
        for value in listed.values()
        if isinstance(value, types.TieredPrices)
        for tier in value.tiers
    }
    tiers = [Tier(above, _rates_at(listed, above + 1)) for above in sorted(thresholds)]
    per_request = from_usd(listed.get("requests_kcount", Decimal(0)) / 1000)
    return Price(source, _rates_at(listed, 0), tiers, per_request)


def _rates_at(listed: dict[str, Decimal | types.TieredPrices], input_tokens: int) -> Rates:
    def rate(key: str, fallback: int | None = None) -> int | None:
        if key not in listed:
            return fallback
        return from_usd(types.calc_unit_price(listed[key], 1, input_tokens, PER_MILLION))

    # As in genai-prices, a leg without a rate of its own costs as the leg that includes it.
    input_rate, output_rate = rate("input_mtok"), rate("output_mtok")
    cache_write = rate("cache_write_mtok", input_rate)
    return Rates(
        input_rate,
        output_rate,
        rate("cache_read_mtok", input_rate),
        cache_write,
        rate("cache_write_1h_mtok", cache_write),
        rate("output_reasoning_mtok", output_rate),
    )
