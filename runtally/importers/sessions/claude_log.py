"""Reads the lines of one of Claude Code's log files, without I/O."""

from functools import lru_cache
from typing import Any

from msgspec import Raw, Struct, field

from executor_service.providers.claude.responses import SELLERS, bedrock_name, family
from executor_service.providers.sellers import seller_of
from runtally.importers.sessions.claude_usage import read_usage
from runtally.importers.sessions.logs import (
    Count,
    Findings,
    LineFormat,
    Log,
    Moment,
    milliseconds,
    set_time,
)
from runtally_api.accounting.v1.events_pb2 import Usage

UNANSWERED = "a request has no answer in the log"
_NO_USAGE = "a response came without usage"

# In the order of `providers.counts.LEGS`.
Legs = tuple[float, float, float, float, float, float]


class _Message(Struct, gc=False):
    id: str = ""
    model: str = ""
    stop_reason: str | None = None
    stop_details: dict[str, Any] | None = None
    usage: Raw = Raw(b"null")


class _Came(Struct, gc=False):
    request_id: str | None = field(name="requestId", default=None)
    is_aborted: bool = field(name="isAborted", default=False)
    usage: Raw = Raw(b"null")


class _Attachment(Struct, gc=False):
    type: str = ""
    source: Any = None
    sent: Any = None
    came: _Came | None = None


class _Error(Struct, gc=False):
    status: int | None = None


class _ToolResult(Struct, rename="camel", gc=False):
    agent_id: Any = None


class ModelTotals(Struct, rename="camel", gc=False):
    input_tokens: Count = 0
    output_tokens: Count = 0
    thinking_tokens: Count = 0
    cache_read_input_tokens: Count = 0
    cache_creation_input_tokens: Count = 0
    one_hour_writes: Count = field(name="cacheCreationEphemeral1hInputTokens", default=0)
    web_search_requests: Count = 0


class _Line(Struct, rename="camel", gc=False):
    type: str = ""
    subtype: str = ""
    id: str = ""
    uuid: str = ""
    timestamp: Moment | None = None
    session_id: str = ""
    cwd: str = ""
    git_branch: str | None = None
    agent_id: str | None = None
    message: _Message | None = None
    request_id: str | None = None
    request_ref: str | None = None
    request_session_id: str | None = None
    requested_model: str | None = None
    is_aborted_mid_stream: bool = False
    api_error_status: int | None = None
    error: _Error | str | None = None
    attachment: _Attachment | None = None
    tool_use_result: _ToolResult | list[Raw] | str | None = None
    provider: str = ""
    start_time: Count = 0
    model_usage: dict[str, ModelTotals] | None = None


FORMAT = LineFormat(_Line, ("assistant", "api-request", "attachment", "system", "cost-state"))


class Itemised(Struct, array_like=True, gc=False):
    """A response that has a line of its own, as Claude Code adds it to its totals."""

    time: int
    request: str
    family: str
    legs: Legs
    partial: bool
    aborted: bool


class Exit(Struct):
    """The totals that Claude Code wrote as it exited. They include earlier exits and a fork's."""

    # When the totals began, and the time of the last line before them.
    start: int
    time: int
    totals: dict[str, ModelTotals]
    # When the next request was made. Until then, late lines may still belong to these totals.
    next_request: int | None = None


class ClaudeLog(Log):
    responses: dict[str, Itemised] = field(default_factory=dict)
    exits: list[Exit] = field(default_factory=list)
    # When its first request of its own was made, as against those that a fork copied.
    began: int | None = None
    logs_requests: bool = False
    # The requests since the last prompt, tool result or error. One HTTP error can end several.
    tries: list[str] = field(default_factory=list)
    seller: str = ""
    # Side calls that have been sent, each with its gap's id and its model.
    calls_sent: list[tuple[str, str]] = field(default_factory=list)
    # When the compactions that this file records were sent, and when those it mentions ended.
    compaction_calls: set[int] = field(default_factory=set)
    compactions: set[int] = field(default_factory=set)
    subagents: set[str] = field(default_factory=set)
    # A fork begins with copies of another session's lines: the last one's time and session.
    copied_until: int = 0
    copied_from: str = ""
    # The time and the input of each response that it copied.
    copies: dict[str, tuple[int, float]] = field(default_factory=dict)
    # The totals that the fork began with, if they are known.
    inherited: Exit | None = None

    def read(self, lines: list[_Line], found: Findings) -> None:
        last_usage: object = None
        for line in lines:
            kind = line.type
            if line.timestamp:
                self.time = milliseconds(line.timestamp)
                self.session_id = line.session_id or self.session_id
                if not self.project:
                    self.project, self.node_id = line.cwd, line.agent_id or ""
                    self.branch = "" if line.git_branch == "HEAD" else line.git_branch or ""
            if kind == "assistant" and (message := line.message):
                # Each content block has a line, and most of them repeat the one before.
                usage = message.id, line.request_ref, message.stop_reason, message.usage
                if usage != last_usage or line.is_aborted_mid_stream:
                    last_usage = usage
                    self._read_response(line, message, found)
            elif kind == "api-request":
                self._read_request(line)
            elif kind == "user":
                self.tries.clear()
                result = line.tool_use_result
                if type(result) is _ToolResult and result.agent_id and self._has_begun():
                    self.subagents.add(str(result.agent_id))
            elif kind == "system":
                self._read_system(line)
            elif kind == "attachment" and line.attachment and line.attachment.type == "model_call":
                self._read_side_call(line, line.attachment, found)
            elif kind == "api-request-route":
                self.seller = SELLERS.get(line.provider, "")
            elif kind == "cost-state":
                self.exits = [each for each in self.exits if each.time != self.time]
                self.exits.append(Exit(line.start_time, self.time, line.model_usage or {}))

    def _has_begun(self) -> bool:
        return self.began is not None and self.began <= self.time

    def _read_request(self, line: _Line) -> None:
        self.gaps[line.id] = (self.time, UNANSWERED)
        self.tries.append(line.id)
        self.began, self.logs_requests = self.began or self.time, True
        for each in self.exits[-1:]:
            if each.next_request is None and each.time < self.time:
                each.next_request = self.time

    def _read_system(self, line: _Line) -> None:
        if line.subtype == "api_error":
            self._end_tries(refused=type(line.error) is _Error and bool(line.error.status))
        elif line.subtype == "compact_boundary":
            if self._has_begun():
                self.compactions.add(self.time)
            else:
                self.copied_until = self.time

    def _end_tries(self, *, refused: bool) -> None:
        """A request that got an HTTP error was not billed."""
        for request in self.tries if refused else ():
            self.gaps.pop(request, None)
        self.tries.clear()

    def _read_response(self, line: _Line, message: _Message, found: Findings) -> None:
        if message.model == "<synthetic>":
            self._end_tries(refused=bool(line.api_error_status))
            return
        if line.request_session_id and line.request_session_id != line.session_id:
            self._read_copy(line, message, found)
            return
        name, request = message.id or line.request_id or line.uuid, line.request_ref or ""
        if (known := self.responses.get(name)) and known.request != request:
            name = f"request {request}"  # A gateway may give every response the same id.
        usages = read_usage(
            message.usage, name, message.model, message.stop_reason, message.stop_details
        )
        if usages:
            self.gaps.pop(request, None)
            self._count(usages, line, line.request_id, line.agent_id or "", found)
        elif request in self.gaps:
            self.gaps[request] = (self.time, _NO_USAGE)
        elif name not in self.responses and bytes(message.usage) == b"null":
            self.gaps[name] = (self.time, _NO_USAGE)

    def _read_copy(self, line: _Line, message: _Message, found: Findings) -> None:
        self.copied_until, self.copied_from = self.time, line.request_session_id or ""
        for usage in read_usage(message.usage, message.id, message.model, message.stop_reason):
            self._describe(usage, line, self.time)
            found.copies[self.copied_from, usage.response_id] = usage
            self.copies[usage.response_id] = (self.time, usage.input_tokens)

    def _read_side_call(self, line: _Line, call: _Attachment, found: Findings) -> None:
        compacts = call.source == "compact"
        if isinstance(call.sent, dict):
            if compacts:
                # Its answer may be dated after the boundary in the main file.
                self.compaction_calls.add(self.time)
            self.gaps[line.uuid] = (self.time, UNANSWERED)
            self.calls_sent.append((line.uuid, str(call.sent.get("model") or "")))
        if came := call.came:
            gap, model = self.calls_sent.pop() if self.calls_sent else ("", "")
            stop_reason = None if came.is_aborted else "end_turn"
            if usages := read_usage(came.usage, came.request_id or line.uuid, model, stop_reason):
                self.gaps.pop(gap, None)
                self._count(usages, line, None, "compaction" if compacts else "side-calls", found)

    def _count(
        self, usages: list[Usage], line: _Line, alias: str | None, node: str, found: Findings
    ) -> None:
        if alias:
            usages[0].aliases.append(alias)
        self.began = self.began or self.time
        asked_for = line.requested_model
        for usage in usages:
            legs = (
                usage.input_tokens,
                usage.output_tokens,
                usage.cache_read_tokens,
                usage.cache_write_tokens,
                usage.cache_write_1h_tokens,
                usage.reasoning_tokens,
            )
            name, partial, time = usage.response_id, usage.partial, self.time
            if known := self.responses.get(name):
                # Older versions put a placeholder for the output on a response's early lines.
                if (not partial, legs[0] + legs[1]) < (not known.partial, sum(known.legs[:2])):
                    continue
                time = known.time
            self.responses[name] = Itemised(
                time,
                line.request_ref or "",
                family_of(asked_for or usage.model),
                legs,
                partial,
                line.is_aborted_mid_stream,
            )
            self._describe(usage, line, time)
            found.responses[node, name] = usage
            asked_for = None

    def _describe(self, usage: Usage, line: _Line, time: int) -> None:
        set_time(usage.time, time)
        if seller := self.seller or _seller_by_id(usage.response_id):
            usage.seller = seller
            usage.model = bedrock_name(usage.model, [line.requested_model or ""])


family_of = lru_cache(maxsize=256)(family)


def _seller_by_id(response_id: str) -> str:
    # Anthropic's own ids have one underscore, and looking each of them up would take too long.
    return "" if response_id.count("_") == 1 else seller_of(response_id=response_id)
