"""Reading Codex's notifications, for the call's thread and its subagents', without I/O."""

import json
import re
from collections.abc import Mapping

from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.codex.rollout import RolloutReader
from executor_service.providers.news import (
    NO_USAGE,
    News,
    Progress,
    Short,
    notice,
    said,
    tool_answered,
    tool_called,
    web_search_fee,
)
from executor_service.providers.request import Json, Reply

_WRITTEN_BY_MODEL = ("agentMessage", "reasoning")
_STATUS_OF_ERROR = {
    "unauthorized": 401,
    "usageLimitExceeded": 402,
    "apiKeySpendLimitExceeded": 402,
    "projectSpendLimitExceeded": 402,
    "organizationSpendLimitExceeded": 402,
    "rateLimitExceeded": 429,
    "internalServerError": 500,
    "serverOverloaded": 503,
}
_STATUS_IN_MESSAGE = re.compile(r"(?:unexpected|last) status:? (\d{3})\b")


class CodexReader:
    def __init__(self, thread_id: str, model: str) -> None:
        self.thread_id = thread_id
        self._response_ids: set[str] = set()
        self.rollouts = {thread_id: RolloutReader(thread_id, model, self._response_ids)}
        # By thread. Empty for a subagent whose turn is yet to be announced.
        self.running_turns: dict[str, str] = {}
        # Set when the call's own turn has ended, or there is no point in waiting for that.
        self.outcome: Reply | Failed | None = None
        self._model = model
        self._completed_turns: list[tuple[str, str]] = []
        self._unfinished_items: set[str] = set()
        self._messages: list[str] = []
        # How many of them were followed by a tool call, and so stand if a request is sent again.
        self._kept_messages = 0
        self._refused_logins = 0

    def read(self, method: str, params: Json) -> list[News]:
        thread_id = params.get("threadId", "")
        match method:
            case "turn/started":
                self.running_turns[thread_id] = params["turn"]["id"]
                return self._rollout(thread_id).add_turn(params["turn"]["id"])
            case "turn/completed":
                return self._end_turn(thread_id, params["turn"])
            case "item/started":
                if thread_id == self.thread_id and params["item"]["type"] not in _WRITTEN_BY_MODEL:
                    self._kept_messages = len(self._messages)
                return self._start_item(params["item"])
            case "item/completed":
                return self._end_item(thread_id, params["item"])
            case "error":
                if thread_id == self.thread_id:
                    del self._messages[self._kept_messages :]
                return self._read_error(params["error"])
            case "model/rerouted":
                self._rollout(thread_id).reroute(params["toModel"])
            case "mcpServer/startupStatus/updated" if params.get("status") == "failed":
                return [notice(f"MCP server {params.get('name')} did not start")]
            case _ if method.startswith("item/") and params.get("delta"):
                return [Progress()]
        return []

    def settle(self) -> list[News]:
        """The last news, once the rollout files have been read to their ends."""
        news = [item for rollout in self.rollouts.values() for item in rollout.end_response()]
        if self._unfinished_items:
            # Over a WebSocket, Codex does not announce its first retry.
            news.append(Short("a response was cut off"))
        if not all(
            self.rollouts[thread].has_counted(turn) for thread, turn in self._completed_turns
        ):
            news.append(NO_USAGE)
        if self.running_turns.keys() - {self.thread_id}:
            news.append(Short("a subagent was still running"))
        return news

    def _rollout(self, thread_id: str) -> RolloutReader:
        if thread_id not in self.rollouts:
            self.rollouts[thread_id] = RolloutReader(thread_id, self._model, self._response_ids)
        return self.rollouts[thread_id]

    def _end_turn(self, thread_id: str, turn: Json) -> list[News]:
        self.running_turns.pop(thread_id, None)
        if turn["status"] == "completed":
            self._completed_turns.append((thread_id, turn["id"]))
        if thread_id == self.thread_id and self.outcome is None:
            if turn["status"] == "completed":
                last_message = self._messages[-1] if self._messages else ""
                self.outcome = Reply("".join(self._messages), thread_id, last_message)
            else:
                self.outcome = _failure(turn.get("error") or {"message": f"turn {turn['status']}"})
        return [Short("a turn was interrupted")] if turn["status"] == "interrupted" else []

    def _start_item(self, item: Json) -> list[News]:
        match item["type"]:
            case kind if kind in _WRITTEN_BY_MODEL:
                self._unfinished_items.add(item["id"])
                return [Progress("thinking" if kind == "reasoning" else "")]
            case "commandExecution":
                return tool_called("shell", item["command"])
            case "mcpToolCall":
                arguments = json.dumps(item.get("arguments"), ensure_ascii=False)
                return tool_called(f"{item['server']}.{item['tool']}", arguments)
            case "fileChange":
                return tool_called("edit", ", ".join(change["path"] for change in item["changes"]))
            case "contextCompaction":
                return [Progress("compacting the conversation")]
        return []

    def _end_item(self, thread_id: str, item: Json) -> list[News]:
        self._unfinished_items.discard(item["id"])
        match item["type"]:
            case "agentMessage":
                if thread_id == self.thread_id:
                    self._messages.append(item["text"])
                return said(item["text"])
            case "commandExecution":
                return tool_answered(item.get("aggregatedOutput") or "")
            case "mcpToolCall":
                return tool_answered(json.dumps(item.get("result") or item.get("error")))
            case "webSearch":
                query = item.get("query") or ""
                return [*tool_called("search", query), web_search_fee(self._model)]
            case "subAgentActivity" if item.get("kind") == "started":
                if item["agentThreadId"] not in self.rollouts:
                    self.running_turns[item["agentThreadId"]] = ""
                return tool_called("subagent", item.get("agentPath") or "")
        return []

    def _read_error(self, error: Json) -> list[News]:
        if _status(error) in failures.REFUSED_LOGIN:
            # One retry may follow a refreshed token.
            self._refused_logins += 1
            if self._refused_logins > 1 and self.outcome is None:
                self.outcome = _failure(error)
        news: list[News] = [notice(_detail(error))]
        return [*news, Short("a connection was lost")] if _lost_connection(error) else news


def _detail(error: Json) -> str:
    return str(error.get("additionalDetails") or error["message"])


def _status(error: Json) -> int | None:
    info = error.get("codexErrorInfo")
    if isinstance(info, Mapping):
        status = next(iter(info.values())).get("httpStatusCode")
    else:
        status = _STATUS_OF_ERROR.get(info or "")
    in_message = _STATUS_IN_MESSAGE.search(_detail(error))
    return status or (int(in_message[1]) if in_message else None)


def _lost_connection(error: Json) -> bool:
    if "stream disconnected" in _detail(error):
        return True
    return isinstance(error.get("codexErrorInfo"), Mapping) and _status(error) is None


def _failure(error: Json) -> Failed:
    if _lost_connection(error):
        return failures.disconnected("codex", _detail(error))
    return failures.refused("codex", _status(error), _detail(error))
