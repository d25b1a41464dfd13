"""Reads the usage of a response that a program hands over, whichever API it came from."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from accounting_service.ledger.reports import is_provider_id
from executor_service.graph.text import sendable
from executor_service.graph.usage import usage_from_fields
from executor_service.providers.counts import price_terms, usage_from_chat, usage_from_responses
from executor_service.providers.messages_response import MessagesResponse
from executor_service.providers.sellers import name_to_price, seller_of
from runtally_api.accounting.v1.events_pb2 import Usage
from service_kit.errors import InvalidArgument

# The first whose telltale keys appear decides. None stands for Anthropic's Messages API.
_APIS = (
    ({"prompt_tokens", "completion_tokens"}, usage_from_chat),
    ({"input_tokens_details"}, usage_from_responses),
    ({"cache_read_input_tokens", "cache_creation_input_tokens"}, None),
    (
        {"cache_read_tokens", "cache_write_tokens", "reasoning_tokens", "cost_usd"},
        usage_from_fields,
    ),
    ({"total_tokens"}, usage_from_responses),
)
# OpenAI charges for these by the piece, and lists them only in the response's output.
_PAID_TOOLS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
)


def usages_of(
    reported: object, model: str = "", response_id: str = "", time: datetime | None = None
) -> list[Usage]:
    """From a whole response or its `usage`, as an SDK's object or a dict. None is unknown usage.

    The first is the response's own. Any others are of requests within it, such as a compaction.
    """
    counts, asked = _fields(_part(reported, "usage", reported)), sendable(str(model or ""))
    name = name_to_price(asked, _text(reported, "model"))
    convert = next((read for keys, read in _APIS if keys & counts.keys()), None)
    if convert:
        usage = convert(counts)
        usage.model = name
        usage.MergeFrom(price_terms({"service_tier": _text(reported, "service_tier"), **counts}))
        _count_embeddings(usage, reported, counts.get("total_tokens"))
        usages = [usage]
    else:
        usages = _usages_of_message(reported, counts, name)
    usages[0].other_fees |= _used_a_paid_tool(reported)
    seller = seller_of(response_id=_text(reported, "id"))
    response_id = sendable(str(response_id or "")) or _id_of(reported)
    seconds = _seconds_of(time) if time is not None else _created(reported)
    for number, usage in enumerate(usages):
        usage.seller = usage.seller or seller
        if response_id:
            usage.response_id = f"{response_id}:{number}" if number else response_id
        if seconds is not None:
            usage.time.FromMicroseconds(round(seconds * 1e6))
    return usages


def _id_of(reported: object) -> str:
    """A gateway may give all its responses one id, so only a provider's own is believed."""
    stated = _text(reported, "id")
    return stated if is_provider_id(stated) else ""


def _seconds_of(time: object) -> float:
    if not isinstance(time, datetime) or not 1970 < time.year < 9998:
        raise InvalidArgument(f"time is {time!r:.100}; pass a datetime after 1970")
    return time.timestamp()


def _created(reported: object) -> float | None:
    """OpenAI's responses say when they were made. Gateways put 0 or milliseconds there too."""
    stated = _part(reported, "created", _part(reported, "created_at"))
    is_seconds = isinstance(stated, int | float) and 10**9 < stated < 10**10
    return float(stated) if is_seconds else None


def _usages_of_message(reported: object, counts: Mapping[str, Any], model: str) -> list[Usage]:
    response = MessagesResponse("", model, 0)
    for block in _items(reported, "content"):
        if _part(block, "type") == "fallback":
            response.read_block(_fields(block))
    details = {"category": _part(_part(reported, "stop_details"), "category")}
    response.update(counts, _text(reported, "stop_reason") or "end_turn", details)
    usages = response.usages
    for usage in usages:
        # They are named and dated later. A missing count is for accounting to judge.
        usage.ClearField("response_id")
        usage.ClearField("time")
        usage.partial &= usage.HasField("output_tokens")
    return usages


def _count_embeddings(usage: Usage, reported: object, total: object) -> None:
    """An embeddings response has no output count, and some have only a total."""
    if usage.HasField("output_tokens"):
        return
    is_embeddings = _part(reported, "object") == "list"
    if is_embeddings and not usage.HasField("input_tokens"):
        usage.MergeFrom(usage_from_fields({"input_tokens": total}))
    if usage.HasField("input_tokens") and (is_embeddings or total == usage.input_tokens):
        usage.output_tokens = 0


def _used_a_paid_tool(reported: object) -> bool:
    return any(_part(item, "type") in _PAID_TOOLS for item in _items(reported, "output"))


def _part(whole: object, name: str, default: object = None) -> Any:
    return whole.get(name, default) if isinstance(whole, Mapping) else getattr(whole, name, default)


def _text(whole: object, name: str) -> str:
    return sendable(text) if isinstance(text := _part(whole, name), str) else ""


def _items(whole: object, name: str) -> list[object]:
    return items if isinstance(items := _part(whole, name), list) else []


def _fields(counts: Any) -> Mapping[str, Any]:
    if hasattr(counts, "model_dump"):
        counts = counts.model_dump(by_alias=True, warnings=False)
    if counts is None:
        return {}
    if not isinstance(counts, Mapping):
        raise InvalidArgument(
            f"cannot read usage from a {type(counts).__name__}; pass a response of Anthropic's or "
            "OpenAI's, its `usage`, or a dict with input_tokens and output_tokens"
        )
    return counts
