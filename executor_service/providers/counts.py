"""Each API's usage object as a report, with the cache inside input and reasoning inside output.

Nothing is checked here: what is missing stays unset, and what is not a number becomes NaN.
"""

from collections.abc import Mapping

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


def usage_from_messages(counts: Json) -> Usage:
    """Anthropic's Messages API, whose own input leaves the cache out."""
    usage = usage_from_fields(
        {
            "input_tokens": counts.get("input_tokens"),
            "output_tokens": counts.get("output_tokens"),
            "cache_read_tokens": counts.get("cache_read_input_tokens"),
            "cache_write_tokens": counts.get("cache_creation_input_tokens"),
            "cache_write_1h_tokens": _detail(counts, "cache_creation", "ephemeral_1h_input_tokens"),
            "reasoning_tokens": _detail(counts, "output_tokens_details", "thinking_tokens"),
        }
    )
    # A sum must not make a bad input look good. With a bad cache leg the whole input is unknown.
    if usage.HasField("input_tokens") and is_count(usage.input_tokens):
        cache = (usage.cache_read_tokens, usage.cache_write_tokens)
        usage.input_tokens += sum(leg for leg in cache if is_count(leg))
        usage.partial = not all(map(is_count, cache))
    return usage


def usage_from_responses(counts: Json) -> Usage:
    """OpenAI's Responses API."""
    return _usage_from_openai(counts, "input_tokens", "output_tokens")


def usage_from_chat(counts: Json) -> Usage:
    """OpenAI's Chat Completions API, and servers compatible with it."""
    return _usage_from_openai(counts, "prompt_tokens", "completion_tokens")


def is_count(number: float) -> bool:
    return number >= 0 and number.is_integer()


def has_tokens(usage: Usage) -> bool:
    """No response is free of tokens, so zeros throughout stand for missing usage."""
    return any(getattr(usage, leg) != 0 for leg in LEGS)


def _usage_from_openai(counts: Json, prompt: str, answer: str) -> Usage:
    written = _detail(counts, f"{prompt}_details", "cache_write_tokens")
    if written is None:
        # LiteLLM's name for it, and there too it is part of the input.
        written = counts.get("cache_creation_input_tokens")
    usage = usage_from_fields(
        {
            "input_tokens": counts.get(prompt),
            "output_tokens": counts.get(answer),
            "cache_read_tokens": _detail(counts, f"{prompt}_details", "cached_tokens"),
            "cache_write_tokens": written,
            "reasoning_tokens": _detail(counts, f"{answer}_details", "reasoning_tokens"),
            "cost_usd": counts.get("cost"),
        }
    )
    # Some compatible servers bill thinking apart from the output, as their total gives away.
    if all(type(counts.get(name)) is int and counts[name] >= 0 for name in (prompt, answer)):
        total = counts.get("total_tokens")
        if isinstance(total, int) and total > counts[prompt] + counts[answer]:
            usage.output_tokens = total - counts[prompt]
        elif total is None and usage.reasoning_tokens > usage.output_tokens:
            usage.output_tokens += usage.reasoning_tokens
    return usage


def _detail(counts: Json, group: str, name: str) -> object:
    details = counts.get(group)
    return details.get(name) if isinstance(details, Mapping) else None
