"""Reading Claude Code's messages, without I/O."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import claude_agent_sdk as sdk

from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.claude.remainder import settle
from executor_service.providers.claude.subagents import Subagents
from executor_service.providers.counts import has_tokens
from executor_service.providers.messages_response import MessagesResponse
from executor_service.providers.news import (
    News,
    Progress,
    Session,
    Short,
    notice,
    said,
    tool_answered,
    tool_called,
)
from executor_service.providers.replies import is_limit_notice
from executor_service.providers.request import Json, Reply
from runtally_api.accounting.v1.events_pb2 import Usage

# The "model" of the messages that Claude Code writes itself.
_SYNTHETIC = "<synthetic>"
_CUT_REMINDER = "Your response above was cut off"


@dataclass(slots=True)
class _Turn:
    """A response in the main conversation."""

    response: MessagesResponse
    text: list[str] = field(default_factory=list)
    # Something has been added to the conversation after it.
    goes_on: bool = False


class ClaudeReader:
    def __init__(self) -> None:
        # The session's totals per model before this call.
        self.starting_totals: Mapping[str, Json] = {}
        # Set once there is no point in letting Claude Code go on.
        self.hopeless: Failed | None = None
        self.subagents = Subagents()
        self._main: list[_Turn] = []
        self._streaming_id: str | None = None
        self._agent_tasks: set[str] = set()
        self._response_ids: set[str] = set()
        self._session_id = ""
        self._result: sdk.ResultMessage | None = None
        self._json_text = ""
        self._error_kind = ""
        self._compacted = False
        self._broken_off = False
        self._interrupted = False

    def read(self, message: sdk.Message, now: float) -> list[News]:
        match message:
            case sdk.StreamEvent(parent_tool_use_id=None):
                return self._read_event(message.event, now)
            case sdk.AssistantMessage():
                return self._read_assistant(message, now)
            case sdk.UserMessage(content=list(blocks)):
                if self._main and not message.parent_tool_use_id:
                    self._main[-1].goes_on = True
                return [item for block in blocks for item in self._read_user_block(block)]
            case sdk.SystemMessage():
                return self._read_system(message.subtype, message.data)
            case sdk.ResultMessage():
                return self._read_result(message)
        return []

    def subagent_transcript(self, message: sdk.Message) -> str:
        """If the message says that a subagent has ended, the path of its transcript."""
        if (
            isinstance(message, sdk.TaskNotificationMessage)
            and message.task_id in self._agent_tasks
        ):
            return message.output_file
        return ""

    def interrupt(self) -> None:
        self._interrupted = self._broken_off = True

    def doubt_side_requests(self) -> list[News]:
        """The debug log shows lost usage. If no response ever began, nothing was spent."""
        if self._broken_off or not (self._main or self._compacted):
            return []
        return self._break_off("a compaction or a subagent's request lost its usage")

    def settle(self) -> list[News]:
        """The last news, however the call ended."""
        if self._result is None:
            return [] if self.hopeless and not self._main else [Short("Claude Code gave no result")]
        unfinished = any(not turn.response.stop_reason for turn in self._main)
        news = self._break_off("a subagent did not finish") if self.subagents.unfinished else []
        if unfinished:
            news += self._break_off("a response was cut off")
        return news + settle(
            self.starting_totals,
            self._result.model_usage or {},
            _counted([turn.response for turn in self._main]),
            _counted(list(self.subagents.responses.values())),
            subagent_may_have_retried=self.subagents.may_have_retried,
            broken_off=self._broken_off,
        )

    def reply(self) -> Reply | Failed:
        if self.hopeless:
            return self.hopeless
        if self._result is None:
            return failures.crashed("claude", 0, "it gave no result")
        if _was_aborted(self._result):
            return Failed("claude was interrupted")
        if self._result.is_error:
            return self._failure(self._result)
        text = "".join(part for turn in self._main for part in turn.text)
        last_text = self._result.result or ""
        return Reply(text or last_text, self._session_id, self._json_text or last_text)

    def _read_event(self, event: Json, now: float) -> list[News]:
        delta = event.get("delta") or {}
        match event.get("type"):
            case "message_start":
                message = event.get("message") or {}
                self._streaming_id = message.get("id") or ""
                response = self._new_response(self._streaming_id, message.get("model") or "", now)
                self._main.append(_Turn(response))
                return response.update(message.get("usage"))
            # When interrupted, Claude Code makes up a last delta, which has no stop reason.
            case "message_delta" if self._main and (
                delta.get("stop_reason") or not self._interrupted
            ):
                return self._main[-1].response.update(event.get("usage"), delta.get("stop_reason"))
            case "content_block_delta" if delta.get("thinking"):
                return [Progress("thinking")]
            case "content_block_delta" if delta.get("text") or delta.get("partial_json"):
                return [Progress()]
        return []

    def _read_user_block(self, block: sdk.ContentBlock) -> list[News]:
        if isinstance(block, sdk.ToolResultBlock):
            return tool_answered(_result_text(block))
        if isinstance(block, sdk.TextBlock) and block.text.startswith(_CUT_REMINDER):
            return self._break_off("a response was cut off")
        return []

    def _drop_unfinished_text(self) -> None:
        """The request is being sent again. Otherwise the model goes on from a cut response."""
        if self._main and not (self._main[-1].response.stop_reason or self._main[-1].goes_on):
            self._main[-1].text.clear()

    def _read_assistant(self, message: sdk.AssistantMessage, now: float) -> list[News]:
        texts = [block.text for block in message.content if isinstance(block, sdk.TextBlock)]
        if message.model == _SYNTHETIC:
            notices: list[News] = [notice(text) for text in texts]
            if message.parent_tool_use_id and message.error:
                return notices + self._break_off("a subagent's request failed")
            self._error_kind = message.error or ""
            return notices
        news: list[News] = []
        message_id = message.message_id or ""
        if message.parent_tool_use_id:
            news += self.subagents.read_message(message_id, message.model, message.usage, now)
        else:
            if message_id != self._streaming_id:
                news += self._break_off("a stream failed, and was asked for again unstreamed")
                self._drop_unfinished_text()
                self._streaming_id = message_id
                self._main.append(_Turn(self._new_response(message_id, message.model, now)))
                news += self._main[-1].response.update(message.usage, message.stop_reason)
            self._main[-1].text += texts
        for block in message.content:
            if isinstance(block, sdk.TextBlock):
                news += said(block.text)
            elif isinstance(block, sdk.ToolUseBlock | sdk.ServerToolUseBlock):
                news += tool_called(block.name, _arguments_text(block.input))
        return news

    def _read_system(self, subtype: str, data: Json) -> list[News]:
        match subtype:
            case "init":
                self._session_id = data.get("session_id", "")
                down = [s["name"] for s in data.get("mcp_servers", ()) if s["status"] == "failed"]
                notices = [notice(f"MCP server {name} did not start") for name in down]
                return [Session(self._session_id), *notices]
            case "api_retry":
                return self._read_retry(data)
            case "status" if data.get("status") == "compacting":
                self._compacted = True
                return [Progress("compacting the conversation")]
            case "task_started" if data.get("task_type") == "local_agent":
                self._agent_tasks.add(data["task_id"])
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
        if status is None:
            return self._break_off("a connection was lost, and the request sent again")
        return [notice(f"HTTP {status}; Claude Code tries again")]

    def _read_result(self, result: sdk.ResultMessage) -> list[News]:
        # A background subagent's end starts another turn, with a result and totals of its own.
        self._result = result
        if result.structured_output is not None:
            self._json_text = json.dumps(result.structured_output, ensure_ascii=False)
        if _was_aborted(result):
            return self._break_off("Claude Code was interrupted")
        return self._break_off("a request got no answer") if self._went_unanswered(result) else []

    def _went_unanswered(self, result: sdk.ResultMessage) -> bool:
        if result.terminal_reason != "api_error" or result.api_error_status:
            return False
        return self._error_kind in ("", "unknown", "server_error")

    def _failure(self, result: sdk.ResultMessage) -> Failed:
        detail = "; ".join(result.errors or ()) or result.result or result.subtype
        if self._error_kind == "billing_error" or is_limit_notice(detail):
            return failures.out_of_credit("claude", detail)
        if self._went_unanswered(result):
            return failures.disconnected("claude", detail)
        login_failed = self._error_kind == "authentication_failed"
        status = result.api_error_status or (401 if login_failed else None)
        return failures.refused("claude", status, detail)

    def _new_response(self, message_id: str, model: str, now: float) -> MessagesResponse:
        # A gateway may give every response the same id, or none.
        if not message_id or message_id in self._response_ids:
            message_id = f"{message_id}#{len(self._response_ids)}"
        self._response_ids.add(message_id)
        return MessagesResponse(message_id, model, now)

    def _break_off(self, reason: str) -> list[News]:
        self._broken_off = True
        return [Short(reason)]


def _was_aborted(result: sdk.ResultMessage) -> bool:
    return (result.terminal_reason or "").startswith("aborted")


def _counted(responses: list[MessagesResponse]) -> list[Usage]:
    return [usage for response in responses if has_tokens(usage := response.usage)]


def _arguments_text(arguments: Json) -> str:
    if isinstance(command := arguments.get("command"), str):
        return command
    return json.dumps(arguments, ensure_ascii=False)


def _result_text(block: sdk.ToolResultBlock) -> str:
    if isinstance(block.content, list):
        return "\n".join(part.get("text") or f"[{part.get('type')}]" for part in block.content)
    return block.content or ""
