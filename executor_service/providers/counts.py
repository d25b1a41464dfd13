"""Each API's usage object as a report, with the cache inside input and reasoning inside output.

Nothing is checked here: what is missing stays unset, and what is not a number becomes NaN.
A field that is not known here may be billed, so it sets `other_fees`: the cost is a lower bound.
"""

import re
from collections.abc import Iterator, Mapping

from executor_service.graph.text import sendable
from executor_service.graph.usage import usage_from_fields
from executor_service.providers.request import Json
from runtally_api.accounting.v1.events_pb2 import Usage

LEGS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "reasoning_tokens",
)
_PRICE_TERMS = ("service_tier", "speed", "inference_geo")
_TICKS_PER_USD = 10**10

# Where each API has each leg. Of several names, the first whose figure is not zero counts.
_Names = Mapping[str, tuple[str, ...]]
_MESSAGES: _Names = {
    "input_tokens": ("input_tokens",),
    "output_tokens": ("output_tokens",),
    "cache_read_tokens": ("cache_read_input_tokens",),
    "cache_write_tokens": ("cache_creation_input_tokens",),
    "cache_write_1h_tokens": ("cache_creation.ephemeral_1h_input_tokens",),
    "reasoning_tokens": ("output_tokens_details.thinking_tokens",),
}


def _openai_names(prompt: str, answer: str) -> _Names:
    """OpenAI's own name for each leg, and then those of compatible servers and libraries."""
    details, singular = f"{prompt}_details", f"{prompt.removesuffix('s')}_details"
    return {
        "input_tokens": (prompt,),
        "output_tokens": (answer,),
        "cache_read_tokens": (
            f"{details}.cached_tokens",
            f"{details}.cache_read_input_tokens",
            f"{singular}.cached_tokens",
            f"{singular}.cache_read",
            "prompt_cache_hit_tokens",
            "cache_read_input_tokens",
            "cached_tokens",
            "num_cached_tokens",
        ),
        "cache_write_tokens": (
            f"{details}.cache_write_tokens",
            f"{details}.cache_creation_tokens",
            f"{details}.cache_creation_input_tokens",
            f"{singular}.cache_creation",
            "cache_creation_input_tokens",
        ),
        "cache_write_1h_tokens": (
            f"{details}.cache_creation_token_details.ephemeral_1h_input_tokens",
            "cache_creation.ephemeral_1h_input_tokens",
        ),
        "reasoning_tokens": (
            f"{answer}_details.reasoning_tokens",
            "output_token_details.reasoning",
            "reasoning_tokens",
        ),
    }


_RESPONSES = _openai_names("input_tokens", "output_tokens")
_CHAT = _openai_names("prompt_tokens", "completion_tokens")

# Fields that add nothing to the price of the legs.
_FREE_FIELD = re.compile(
    # Sums of the legs, and parts that are billed at their leg's rate
    r"(total_tokens|prompt_cache_miss_tokens|prompt_tokens_details\.image_tokens)$"
    r"|.*\.(text|(accepted|rejected)_prediction|ephemeral_5m_input|ttl_30m)_tokens$"
    # Amounts of money, which say what the other fields cost
    r"|(cost|cost_details|cost_in_usd_ticks|estimated_cost|is_byok)\b"
    # What is free, or has already been applied to the legs
    r"|server_tool_use\.web_fetch_requests$|fallback_credit\b"
    # Labels and timings
    r"|(id|model|object|type|stop_reason|is_last_response|acceptance_rate)$"
    r"|(.*[._])?(time|latency|per_sec(ond)?)([._]|$)"
)


def usage_from_messages(counts: Json) -> Usage:
    """Anthropic's Messages API, whose own input leaves the cache out."""
    # MessagesResponse reports the iterations.
    usage = _read({name: counts[name] for name in counts if name != "iterations"}, _MESSAGES)
    # A sum must not make a bad input look good. With a bad cache leg the whole input is unknown.
    if usage.HasField("input_tokens") and is_count(usage.input_tokens):
        cache = (usage.cache_read_tokens, usage.cache_write_tokens)
        usage.input_tokens += sum(leg for leg in cache if is_count(leg))
        usage.partial = not all(map(is_count, cache))
    return usage


def usage_from_responses(counts: Json) -> Usage:
    """OpenAI's Responses API."""
    return _with_the_rest_of_the_total(_read(counts, _RESPONSES), counts.get("total_tokens"))


def usage_from_chat(counts: Json) -> Usage:
    """OpenAI's Chat Completions API, and servers compatible with it."""
    return _with_the_rest_of_the_total(_read(counts, _CHAT), counts.get("total_tokens"))


def price_terms(fields: Json) -> Usage:
    """The words in a response, or in its usage, that choose among a model's prices."""
    terms = Usage()
    for name in _PRICE_TERMS:
        setattr(terms, name, sendable(str(fields.get(name) or "")))
    return terms


def is_count(number: float) -> bool:
    return number >= 0 and number.is_integer()


def has_tokens(usage: Usage) -> bool:
    """No response is free of tokens, so zeros throughout stand for missing usage."""
    return any(getattr(usage, leg) != 0 for leg in LEGS)


def _read(counts: Json, names: _Names) -> Usage:
    fields = dict(_flattened(counts))
    figures = {"cost_usd": _stated_cost(fields)}
    for leg, paths in names.items():
        found = [fields.pop(path) for path in paths if path in fields]
        figures[leg] = next(filter(None, found), found[0] if found else None)
    usage = usage_from_fields(figures)
    usage.MergeFrom(price_terms(counts))
    usage.other_fees = any(
        value and path not in _PRICE_TERMS and not _FREE_FIELD.match(path)
        for path, value in fields.items()
    )
    if "is_byok" in fields:
        usage.seller = "openrouter"
        usage.other_fees |= bool(fields["is_byok"]) and not usage.HasField("cost_usd")
    return usage


def _flattened(counts: Json, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each field that is not null, under a path such as `cache_creation.ephemeral_5m_...`."""
    for name, value in counts.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _stated_cost(fields: Mapping[str, object]) -> object:
    cost = fields.get("cost", fields.get("cost.total_cost"))
    if fields.get("is_byok"):
        # With the user's own key, `cost` is only OpenRouter's fee, and the model's host bills too.
        fee, upstream = cost or 0, fields.get("cost_details.upstream_inference_cost")
        if isinstance(fee, int | float) and isinstance(upstream, int | float):
            return fee + upstream
        return None
    if cost is None and isinstance(ticks := fields.get("cost_in_usd_ticks"), int):
        return ticks / _TICKS_PER_USD
    return cost


def _with_the_rest_of_the_total(usage: Usage, total: object) -> Usage:
    """Some compatible servers count the cache apart from the input, or thinking from the output."""
    has_both = usage.HasField("input_tokens") and usage.HasField("output_tokens")
    if not (has_both and is_count(usage.input_tokens) and is_count(usage.output_tokens)):
        return usage
    if isinstance(total, int) and (rest := total - usage.input_tokens - usage.output_tokens) > 0:
        cache = usage.cache_read_tokens + usage.cache_write_tokens
        if rest == cache != usage.reasoning_tokens:
            usage.input_tokens += rest
        else:
            usage.output_tokens += rest
    elif total is None and usage.reasoning_tokens > usage.output_tokens:
        usage.output_tokens += usage.reasoning_tokens
    return usage
