"""A usage object in Claude Code's log, as reports."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from executor_service.providers.counts import has_tokens
from executor_service.providers.messages_response import MessagesResponse
from runtally.importers.sessions.logs import Count
from runtally_api.accounting.v1.events_pb2 import Usage


class _Plain(Struct, forbid_unknown_fields=True, gc=False, frozen=True):
    pass


class _Writes(_Plain, frozen=True):
    ephemeral_1h_input_tokens: Count | None = None
    ephemeral_5m_input_tokens: Count | None = None


class _OutputDetails(_Plain, frozen=True):
    thinking_tokens: Count | None = None


class _ServerTools(_Plain, frozen=True):
    web_search_requests: Literal[0] = 0
    web_fetch_requests: Count = 0


class _Answer(Struct, gc=False):
    type: Literal["message"]


class _OrdinaryUsage(_Plain, frozen=True):
    """One request, with nothing to pay but its tokens. Nearly all are, and it is quick to read."""

    input_tokens: Count
    output_tokens: Count
    cache_read_input_tokens: Count
    cache_creation_input_tokens: Count
    cache_creation: _Writes = _Writes()
    output_tokens_details: _OutputDetails = _OutputDetails()
    server_tool_use: _ServerTools | None = None
    iterations: Annotated[list[_Answer], Meta(max_length=1)] | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    fallback_credit: None = None


_decode_ordinary = msgspec.json.Decoder(_OrdinaryUsage).decode


def read_usage(
    text: Raw, response_id: str, model: str, stop_reason: str | None, stop_details: Any = None
) -> list[Usage]:
    """The response's own report, and one for each other request within it. None are all zeros."""
    try:
        if stop_reason != "refusal":
            return _ordinary(_decode_ordinary(text), response_id, model, stop_reason)
    except ValueError:
        pass
    response = MessagesResponse(response_id, model, 0)
    try:
        response.update(msgspec.json.decode(text), stop_reason, stop_details)
    except ValueError:
        return []
    return list(filter(has_tokens, response.usages))


def _ordinary(
    counts: _OrdinaryUsage, response_id: str, model: str, stop_reason: str | None
) -> list[Usage]:
    read, written = counts.cache_read_input_tokens, counts.cache_creation_input_tokens
    all_input = counts.input_tokens + read + written
    if not all_input + counts.output_tokens:
        return []
    usage = Usage(
        response_id=response_id,
        model=model,
        input_tokens=all_input,
        output_tokens=counts.output_tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=counts.cache_creation.ephemeral_1h_input_tokens,
        reasoning_tokens=counts.output_tokens_details.thinking_tokens,
    )
    if not stop_reason:
        usage.partial = True
    if counts.service_tier and counts.service_tier != "standard":
        usage.service_tier = counts.service_tier
    if counts.speed and counts.speed != "standard":
        usage.speed = counts.speed
    if counts.inference_geo:
        usage.inference_geo = counts.inference_geo
    return [usage]
