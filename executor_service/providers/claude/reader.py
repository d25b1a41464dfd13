"""Reading Claude Code's messages, without I/O."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.claude.ending import Ending
from executor_service.providers.claude.remainder import settle
from executor_service.providers.claude.responses import SYNTHETIC, TOOL_CALLS, ClaudeResponse, sell
from executor_service.providers.claude.subagents import Subagents
from executor_service.providers.counts import has_tokens
from executor_service.providers.news import (
    News,
    Progress,
    Session,
    Short,
    notice,
    retrying,
    said,
    tool_answered,
    tool_called,
)
from executor_service.providers.request import MESSAGE_SEPARATOR, Json, Reply
from runtally_api.accounting.v1.events_pb2 import Usage

STRUCTURED_OUTPUT = "StructuredOutput"

# Tools that ask no model themselves, as a subagent or a web fetch does.
_PLAIN_TOOLS = ("Bash", "Edit", "Glob", "Grep", "NotebookEdit", "Read", "Write", "mcp__")
_CUT_REMINDER = "Your response above was cut off"


@dataclass(slots=True)
class _Turn:
    """A response in the main conversation."""

    response: ClaudeResponse
    # Its text. A tool call ends one message and begins the next.
    messages: list[str] = field(default_factory=lambda: [""])
    tools: list[str] = field(default_factory=list)
    # Something has been added to the conversation after it.
    goes_on: bool = False

    def take(self, blocks: list[Json]) -> None:
        for block in blocks:
            if block["type"] == "text":
                self.messages[-1] += block["text"]
            elif block["type"] in TOOL_CALLS:
                self.messages.append("")
                self.tools.append(block["name"])


class ClaudeReader:
    def __init__(self) -> None:
        # The session's totals per model before this call.
        self.starting_totals: Mapping[str, Json] = {}
        self.session_id = ""
        # Of the last message in the main conversation, as the transcript has it too.
        self.last_uuid = ""
        # Set once there is no point in letting Claude Code go on.
        self.hopeless: Failed | None = None
        self.seller = ""
        # Of a cloud's endpoint, where that changes the price and no response says so.
        self.region = ""
        self.subagents = Subagents()
        self._ending = Ending()
        self.model = ""
        self._main: list[_Turn] = []
        self._streaming_id: str | None = None
        self._response_ids: set[str] = set()
        self._result: Json = {}
        self._json_text = ""
        self._compacted = self._ran_tasks = False
        self._broken_off = False
        self._interrupted = False

    @property
    def may_have_answered(self) -> bool:
        """The model has ended its turn, so the result may be about to come."""
        if not self._main or self.subagents.unfinished:
            return False
        last = self._main[-1]
        if last.response.stop_reason == "tool_use":
            return STRUCTURED_OUTPUT in last.tools
        return bool(last.response.stop_reason) and not last.goes_on

    @property
    def ended_by_hook(self) -> bool:
        return self._result.get("terminal_reason") == "hook_stopped"

    @property
    def was_plain(self) -> bool:
        """It had no compaction, subagent or background command, whose traces may come late."""
        return not (self._compacted or self._ran_tasks or self._broken_off)

    @property
    def totals(self) -> Mapping[str, Json]:
        return self._result.get("modelUsage") or {}

    @property
    def runs_plain_tools(self) -> bool:
        return self._called_plain_tools and not self._main[-1].goes_on

    @property
    def ended_in_plain_tools(self) -> bool:
        return self._result.get("terminal_reason") == "aborted_tools" and self._called_plain_tools

    @property
    def _called_plain_tools(self) -> bool:
        """The last response is whole, and its tools make no request of their own."""
        if not self._main or self.subagents.unfinished:
            return False
        last = self._main[-1]
        is_whole = last.response.stop_reason == "tool_use"
        return is_whole and all(name.startswith(_PLAIN_TOOLS) for name in last.tools)

    def read(self, message: Json, now: float) -> list[News]:
        return self.as_sold(self._read(message, now))

    def _read(self, message: Json, now: float) -> list[News]:
        is_main = not message.get("parent_tool_use_id")
        if is_main and message["type"] in ("assistant", "user"):
            self.last_uuid = message.get("uuid", "")
        match message:
            case {"type": "stream_event", "event": event} if is_main:
                return self._read_event(event, now)
            case {"type": "assistant", "message": response}:
                return self._read_assistant(response, message.get("error"), is_main, now)
            case {"type": "user", "message": {"content": list(blocks)}}:
                if self._main and is_main:
                    self._main[-1].goes_on = True
                return [item for block in blocks for item in self._read_user_block(block)]
            case {"type": "system", "subtype": subtype}:
                return self._read_system(subtype, message)
            case {"type": "result"}:
                return self._read_result(message)
            case {"type": "rate_limit_event", "rate_limit_info": limit}:
                self._ending.rate_limit = limit
        return []

    def interrupt(self) -> None:
        self._interrupted = True

    def lose_program(self) -> list[News]:
        return self._break_off("Claude Code ended in mid-call")

    def doubt_side_requests(self) -> list[News]:
        """The debug log shows lost usage. If no response ever began, nothing was spent."""
        if self._broken_off or not (self._main or self._compacted):
            return []
        return self._break_off("a compaction or a subagent's request lost its usage")

    def name_requests(self, request_ids: Mapping[str, str]) -> list[News]:
        news: list[News] = []
        for response in (turn.response for turn in self._main):
            response.request_id = request_ids.get(response.usage.response_id, "")
            if response.request_id and has_tokens(response.usage):
                news.append(response.usage)
        return self.as_sold(news)

    def settle(self) -> list[News]:
        """The last news, however the call ended."""
        if not self._result:
            return [] if self.hopeless and not self._main else [Short("Claude Code gave no result")]
        main = [turn.response for turn in self._main]
        subagent = list(self.subagents.responses.values())
        news = self._break_off("a subagent did not finish") if self.subagents.unfinished else []
        if not all(response.stop_reason for response in main):
            news += self._break_off("a response was cut off")
        if self.seller == "aws":
            # Only the totals say under which names the other models were asked for.
            news += [u for response in (*main, *subagent) for u in response.usages if has_tokens(u)]
        news += settle(
            self.starting_totals,
            self.totals,
            [usage for response in main for usage in response.totalled],
            [usage for response in subagent for usage in response.totalled],
            subagent_may_have_retried=self.subagents.may_have_retried,
            broken_off=self._broken_off,
            asked_for=self.model,
        )
        return self.as_sold(news)

    def reply(self) -> Reply | Failed:
        if self.hopeless:
            return self.hopeless
        if not self._result:
            return failures.crashed("claude", 0, "it gave no result")
        # A turn can have a result of its own while a background subagent is still at work.
        if _was_aborted(self._result) or (self._interrupted and self.subagents.unfinished):
            return failures.failed("claude", FailureKind.REJECTED, "it was interrupted")
        stop_reason = self._main[-1].response.stop_reason if self._main else None
        if failure := self._ending.failure(self._result, stop_reason):
            return failure
        last_text = self._result.get("result") or ""
        return Reply(self._text() or last_text, self.session_id, self._json_text or last_text)

    def _text(self) -> str:
        messages, is_continued = [""], False
        for turn in self._main:
            stop_reason = turn.response.stop_reason
            if not is_continued:
                messages.append("")
            if stop_reason != "refusal":
                messages[-1] += turn.messages[0]
                messages += turn.messages[1:]
            # Claude Code has the model go on from the very word where it was cut off.
            is_continued = stop_reason in ("", "max_tokens")
        return MESSAGE_SEPARATOR.join(text for text in messages if text.strip())

    def _read_event(self, event: Json, now: float) -> list[News]:
        delta = event.get("delta") or {}
        match event.get("type"):
            case "message_start":
                message = event.get("message") or {}
                self._streaming_id = message.get("id") or ""
                response = self._new_response(self._streaming_id, message.get("model") or "", now)
                self._main.append(_Turn(response))
            # When interrupted, Claude Code makes up a last delta, which has no stop reason.
            case "message_delta" if self._interrupted and not delta.get("stop_reason"):
                return []
            case "content_block_delta" if delta.get("thinking"):
                return [Progress("thinking")]
            case "content_block_delta" if delta.get("text") or delta.get("partial_json"):
                return [Progress()]
        return self._main[-1].response.read_event(event) if self._main else []

    def _read_user_block(self, block: Json) -> list[News]:
        if block["type"] == "tool_result":
            return tool_answered(_result_text(block.get("content")))
        if block["type"] == "text" and block["text"].startswith(_CUT_REMINDER):
            return self._break_off("a response was cut off")
        return []

    def _drop_unfinished_text(self) -> None:
        """The request is being sent again. Otherwise the model goes on from a cut response."""
        if self._main and not (self._main[-1].response.stop_reason or self._main[-1].goes_on):
            self._main[-1].messages = [""]

    def _read_assistant(
        self, message: Json, error: str | None, is_main: bool, now: float
    ) -> list[News]:
        model, blocks, counts = message["model"], message["content"], message.get("usage")
        if model == SYNTHETIC:
            notices: list[News] = [notice(b["text"]) for b in blocks if b["type"] == "text"]
            if error and not is_main:
                return notices + self._break_off("a subagent's request failed")
            self._ending.error_kind = error or ""
            return notices
        news: list[News] = []
        message_id = message.get("id") or ""
        if not is_main:
            news += self.subagents.read_message(message_id, model, counts, now)
        else:
            if message_id != self._streaming_id:
                news += self._break_off("a stream failed, and was asked for again unstreamed")
                self._drop_unfinished_text()
                self._streaming_id = message_id
                self._main.append(_Turn(self._new_response(message_id, model, now)))
                news += self._main[-1].response.update(counts, message.get("stop_reason"))
            self._main[-1].take(blocks)
        for block in blocks:
            if block["type"] == "text":
                news += said(block["text"])
            elif block["type"] in TOOL_CALLS:
                news += tool_called(block["name"], _arguments_text(block["input"]))
        return news

    def _read_system(self, subtype: str, data: Json) -> list[News]:
        self._ending.read_system(data)
        match subtype:
            case "init":
                self.model = data.get("model", "")
                return [Session(self.session_id)]
            case "informational":
                return [notice(data.get("content", ""))]
            case "api_retry":
                return self._read_retry(data)
            case "status" if data.get("status") == "compacting":
                self._compacted = True
                return [Progress("compacting the conversation")]
            case "task_started":
                self._ran_tasks = True
                if data.get("task_type") == "local_agent":
                    self.subagents.unfinished.add(data["task_id"])
            case "task_notification" if data.get("status") == "completed":
                self.subagents.unfinished.discard(data["task_id"])
            case "task_progress":
                return [Progress()]
        return []

    def _read_retry(self, data: Json) -> list[News]:
        self._drop_unfinished_text()
        status = data.get("error_status")
        # One retry may follow a refreshed token. Claude Code would go on for minutes.
        if status in failures.REFUSED_LOGIN and data.get("attempt", 0) > 1:
            self.hopeless = failures.refused("claude", status, f"HTTP {status}")
        wait = f"{data.get('retry_delay_ms', 0) / 1000:.0f} s"
        plan = f"trying again in {wait} ({data.get('attempt')} of {data.get('max_retries')})"
        if status is None:
            lost = self._break_off("a connection was lost, and the request sent again")
            return retrying("no connection", plan) + lost
        return retrying(f"HTTP {status}", plan)

    def _read_result(self, result: Json) -> list[News]:
        # A background subagent's end starts another turn, with a result and totals of its own.
        self._result = result
        if result.get("structured_output") is not None:
            self._json_text = json.dumps(result["structured_output"], ensure_ascii=False)
        if _was_aborted(result) and not self.ended_in_plain_tools:
            return self._break_off("Claude Code was interrupted")
        if self._ending.went_unanswered(result):
            return self._break_off("a request got no answer")
        return []

    def as_sold(self, news: list[News]) -> list[News]:
        for item in news:
            if isinstance(item, Usage):
                sell(item, self.seller, self.region, [self.model, *self.totals])
        return news

    def _new_response(self, message_id: str, model: str, now: float) -> ClaudeResponse:
        # A gateway may give every response the same id, or none.
        if not message_id or message_id in self._response_ids:
            message_id = f"{message_id}#{len(self._response_ids)}"
        self._response_ids.add(message_id)
        return ClaudeResponse(message_id, model, now)

    def _break_off(self, reason: str) -> list[News]:
        self._broken_off = True
        return [Short(reason)]


def _was_aborted(result: Json) -> bool:
    return str(result.get("terminal_reason")).startswith("aborted")


def _arguments_text(arguments: Json) -> str:
    if isinstance(command := arguments.get("command"), str):
        return command
    return json.dumps(arguments, ensure_ascii=False)


def _result_text(content: str | list[Json] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.get("text") or f"[{part.get('type')}]" for part in content)
    return content or ""
