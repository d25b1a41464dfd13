"""Finds usage in the log events of Claude Code and Codex."""

import re
from collections.abc import Iterable

from accounting_service.otlp.observations import Observations
from accounting_service.otlp.records import Record
from runtally_api.accounting.v1.events_pb2 import Usage

CLAUDE_SCOPE = "com.anthropic.claude_code"

_CLAUDE_SELLERS = {"bedrock": "aws", "mantle": "aws", "vertex": "google", "foundry": "azure"}
_CONTEXT_SIZE = re.compile(r"\[\w+\]$")


def observe_logs(records: Iterable[Record]) -> Observations:
    found = Observations()
    for record in records:
        name = record.attributes.text("event.name") or record.name
        if name == "claude_code.api_request" or (name == "api_request" and _is_claude(record)):
            _claude_response(record, found)
        elif name == "codex.sse_event":
            _codex_stream_event(record, found)
        elif name == "codex.agent_communication":
            _codex_subagent(record, found)
    return found


def _is_claude(record: Record) -> bool:
    """Users may rename the service, and a collector may drop the scope."""
    service = record.resource.text("service.name")
    return record.scope.startswith(CLAUDE_SCOPE) or service.startswith("claude-code")


def _claude_response(record: Record, found: Observations) -> None:
    given = record.attributes
    session_id = given.text("session.id") or record.resource.text("session.id")
    if not session_id:
        # Without it the response could not be matched with the same one in a run or a log.
        found.rejected["api_request has no session.id; unset OTEL_METRICS_INCLUDE_SESSION_ID"] += 1
        return
    uncached, output = given.count("input_tokens"), given.count("output_tokens")
    read, written = given.count("cache_read_tokens"), given.count("cache_creation_tokens")
    speed = given.text("speed")
    usage = Usage(
        response_id=given.text("request_id") or record.digest(uncached, output, read, written),
        model=_CONTEXT_SIZE.sub("", given.text("model")),
        input_tokens=None if uncached is None else uncached + (read or 0) + (written or 0),
        output_tokens=output,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=given.count("cache_creation_1h_tokens"),
        partial=given.text("request_status") not in ("", "success"),
        seller=_CLAUDE_SELLERS.get(given.text("anthropic.provider"), ""),
        speed="" if speed == "normal" else speed,
    )
    agent = "compaction" if given.text("query_source") == "compact" else given.text("agent_id")
    found.add(record, "claude-code", session_id, agent=agent, usage=usage)


def _codex_stream_event(record: Record, found: Observations) -> None:
    given = record.attributes
    if given.text("event.kind") != "response.completed":
        return
    thread = given.text("conversation.id")
    counts = given.count("input_token_count"), given.count("output_token_count")
    if counts != (None, None):
        usage = Usage(
            response_id=record.digest(*counts),
            model=given.text("model"),
            model_assumed=True,
            input_tokens=counts[0],
            output_tokens=counts[1],
            cache_read_tokens=given.count("cached_token_count"),
            cache_write_tokens=given.count("cache_write_token_count"),
            reasoning_tokens=given.count("reasoning_token_count"),
            service_tier=given.text("service_tier"),
        )
        found.add(record, "codex", thread, usage=usage)
    elif "error.message" in given:
        found.add(record, "codex", thread, gap="a response was cut off")


def _codex_subagent(record: Record, found: Observations) -> None:
    given = record.attributes
    parent, child = given.text("sender_thread_id"), given.text("receiver_thread_id")
    if given.text("kind") == "spawn" and parent and child:
        found.add(record, "codex", child, parent_session_id=parent)
