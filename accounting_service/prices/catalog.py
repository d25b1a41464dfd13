"""List prices from genai-prices, as rates that are cheap to apply. Slow to import."""

import re
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from functools import lru_cache

import genai_prices
from genai_prices import data_snapshot, types

from accounting_service.ledger.money import from_usd
from accounting_service.ledger.terms import ORDINARY, Terms, with_terms
from accounting_service.prices.rates import FREE, PER_MILLION, Price, Rates, Tier, apart_from
from accounting_service.prices.sellers import BEDROCK, seller_in

_MONTH = r"(?:0[1-9]|1[0-2])"
_DAY = r"(?:0[1-9]|[12]\d|3[01])"
# What makers put after a model's name for a snapshot of it.
_SNAPSHOT = re.compile(
    rf"""(?:-preview|-exp)?[-@](?:
        latest | 00\d | 20\d\d-?{_MONTH}-?{_DAY} | {_MONTH}-?{_DAY} | {_MONTH}-20\d\d | 2\d{_MONTH}
    )$""",
    re.VERBOSE,
)

# What Bedrock and Vertex put after a model's name for their own release of it.
_RELEASE = re.compile(r"(-v\d+)?(:\d+)?$")
# The region and the maker that Bedrock puts before it.
_BEDROCK_PREFIX = re.compile(r"^[a-z-]+\.")

# Anthropic charges this much more for `inference_geo: us`. genai-prices does not list it.
_US_ONLY_FACTOR = Decimal("1.1")
# OpenAI has two names for one tier.
_SAME_TIER = {"fast": "priority", "priority": "fast"}

# genai-prices keeps its rates for the life of the process, and they cannot be hashed.
_converted: dict[tuple[str, tuple[int, ...]], Price] = {}


def list_price(model: str, time: datetime, terms: Terms = ORDINARY) -> Price | None:
    model = model.lower().removesuffix("[1m]")
    found = _find(model, terms.seller or seller_in(model))
    if found is None:
        return None
    provider, info = found
    unlisted = terms.options
    applied: dict[str, str] = {}
    context, factor = None, Decimal(1)
    # A reseller that shares the maker's ordinary rates need not share the others.
    if any(info is own for own in provider.models):
        for option, value in terms.options.items():
            if not context and (context := _context_for(provider, info, option, value, time)):
                applied[option] = unlisted.pop(option)
        if provider.id == "anthropic" and unlisted.get("inference_geo") == "us":
            applied["inference_geo"], factor = unlisted.pop("inference_geo"), _US_ONLY_FACTOR
    source = f"genai-prices {genai_prices.__version__}: {provider.id}/{info.id}"
    source = with_terms(source, applied)
    prices = info.get_prices(time, context)
    key = (source, tuple(map(id, vars(prices).values())))
    if key not in _converted:
        _converted[key] = _convert(source, prices, factor)
    return apart_from(_converted[key], unlisted)


def _context_for(
    provider: types.Provider, info: types.ModelInfo, option: str, value: str, time: datetime
) -> dict[str, str] | None:
    """How genai-prices names an option, if it has the model's rates for it at that time."""
    contexts = [{"processing" if value == "batch" else option: value}]
    if provider.id == "openai" and value in _SAME_TIER:
        contexts.append({option: _SAME_TIER[value]})
    listed = [
        variant.when
        for variant in info.price_variants or ()
        if variant.constraint is None or variant.constraint.active(time)
    ]
    return next((context for context in contexts if context in listed), None)


@lru_cache(maxsize=4096)
def _find(model: str, seller: str) -> tuple[types.Provider, types.ModelInfo] | None:
    # Its own look-up remembers every name that it is asked, without a bound.
    providers = {provider.id: provider for provider in data_snapshot.get_snapshot().providers}
    makers = (p for p in providers.values() if p.model_match and p.model_match.is_match(model))
    provider = providers.get(seller) if seller else next(makers, None)
    if provider is None:
        return None
    if seller == BEDROCK:
        model = _bedrock_name(provider, model)
    for listed_by in (provider.id, *(provider.fallback_model_providers or ())):
        info = providers[listed_by].find_model(model)
        if info and _is_named(info, model, seller):
            return provider, info
    return None


def _bedrock_name(bedrock: types.Provider, model: str) -> str:
    """Takes the name out of an ARN, and adds the date that Bedrock's older Claude models have."""
    model = model.rpartition("/")[2]
    for info in bedrock.models:
        dated = _RELEASE.sub("", info.id.removeprefix("regional.anthropic."))
        if dated != model and _SNAPSHOT.sub("", dated) == model:
            return dated
    return model


def _is_named(info: types.ModelInfo, model: str, seller: str) -> bool:
    """genai-prices matches by prefix, which would give `m-5-mini` the price of `m-5`."""
    forms = {model, _SNAPSHOT.sub("", model)}
    if seller:
        forms |= {_RELEASE.sub("", form) for form in forms}
        forms |= {_SNAPSHOT.sub("", form) for form in forms}
    if seller == BEDROCK:
        forms |= {_BEDROCK_PREFIX.sub("", form) for form in forms}
        forms |= {_BEDROCK_PREFIX.sub("", form) for form in forms}
    return not forms.isdisjoint({info.id.lower(), *_names_in(info.match)})


def _names_in(clause: object) -> Iterator[str]:
    match clause:
        case types.ClauseOr(or_=clauses) | types.ClauseAnd(and_=clauses):
            for each in clauses:
                yield from _names_in(each)
        case (
            types.ClauseEquals(equals=name)
            | types.ClauseStartsWith(starts_with=name)
            | types.ClauseEndsWith(ends_with=name)
            | types.ClauseContains(contains=name)
        ):
            yield name.lower()


def _convert(source: str, prices: types.ModelPrice, factor: Decimal) -> Price:
    listed = {key: value for key, value in vars(prices).items() if value is not None}
    if not listed:
        return Price(source, FREE)
    thresholds = {
        tier.start
        for value in listed.values()
        if isinstance(value, types.TieredPrices)
        for tier in value.tiers
    }
    tiers = [Tier(above, _rates_at(listed, above + 1, factor)) for above in sorted(thresholds)]
    per_request = from_usd(listed.get("requests_kcount", Decimal(0)) / 1000)
    return Price(source, _rates_at(listed, 0, factor), tiers, per_request)


def _rates_at(
    listed: dict[str, Decimal | types.TieredPrices], input_tokens: int, factor: Decimal
) -> Rates:
    def rate(key: str, fallback: int | None = None) -> int | None:
        if key not in listed:
            return fallback
        return from_usd(factor * types.calc_unit_price(listed[key], 1, input_tokens, PER_MILLION))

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
