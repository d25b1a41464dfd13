"""Tells which API a usage object came from."""

from collections.abc import Mapping
from typing import Any

from executor_service.graph.text import sendable
from executor_service.graph.usage import usage_from_fields
from executor_service.providers.counts import (
    usage_from_chat,
    usage_from_messages,
    usage_from_responses,
)
from runtally_api.accounting.v1.events_pb2 import Usage
from service_kit.errors import InvalidArgument

# The first whose telltale keys appear decides. With none, the names are runtally's own.
_APIS = (
    ({"prompt_tokens", "completion_tokens"}, usage_from_chat),
    ({"cache_read_input_tokens", "cache_creation_input_tokens"}, usage_from_messages),
    (
        {"cache_read_tokens", "cache_write_tokens", "reasoning_tokens", "cost_usd"},
        usage_from_fields,
    ),
    ({"input_tokens_details", "total_tokens"}, usage_from_responses),
)


def usage_of(reported: object, model: str = "") -> Usage:
    """From a whole response or its `usage`, as an SDK's object or a dict. None is unknown usage."""
    named, fields = _part(reported, "model"), _fields(_part(reported, "usage", reported))
    convert = next((read for keys, read in _APIS if keys & fields.keys()), usage_from_messages)
    usage = convert(fields)
    usage.model = sendable(named if named and isinstance(named, str) else str(model or ""))
    usage.other_fees = _searched_the_web(reported, fields)
    return usage


def _searched_the_web(reported: object, fields: Mapping[str, Any]) -> bool:
    """Anthropic counts searches in the usage. OpenAI lists them only in the response's output."""
    output = _part(reported, "output")
    items = output if isinstance(output, list) else []
    return bool(_part(fields.get("server_tool_use"), "web_search_requests")) or any(
        _part(item, "type") == "web_search_call" for item in items
    )


def _part(whole: object, name: str, default: object = None) -> Any:
    return whole.get(name, default) if isinstance(whole, Mapping) else getattr(whole, name, default)


def _fields(counts: Any) -> Mapping[str, Any]:
    if hasattr(counts, "model_dump"):
        counts = counts.model_dump(warnings=False)
    if counts is None:
        return {}
    if not isinstance(counts, Mapping):
        raise InvalidArgument(
            f"cannot read usage from a {type(counts).__name__}; pass a response of Anthropic's or "
            "OpenAI's, its `usage`, or a dict with input_tokens and output_tokens"
        )
    return counts
