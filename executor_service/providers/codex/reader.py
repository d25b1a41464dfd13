"""Reading Codex's notifications, for the call's thread and its subagents', without I/O."""

import json
from functools import partial

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Failed, Stopped
from executor_service.providers import failures
from executor_service.providers.codex.errors import (
    detail_of,
    lost_connection,
    status_of,
    turn_failure,
)
from executor_service.providers.codex.rollout import RolloutReader
from executor_service.providers.earlier_work import WOUND_DOWN
from executor_service.providers.news import (
    NO_USAGE,
    News,
    Progress,
    Short,
    notice,
    retrying,
    said,
    tool_answered,
    tool_called,
    web_search_fee,
)
from executor_service.providers.request import MESSAGE_SEPARATOR, Json, Reply

_WRITTEN_BY_MODEL = ("agentMessage", "reasoning")


class CodexReader:
    def __init__(
        self, thread_id: str, model: str, service_tier: str = "", base_url: str = ""
    ) -> None:
        self.thread_id = thread_id
        self._response_ids: set[str] = set()
        self._new_rollout = partial(
            RolloutReader,
            model=model,
            response_ids=self._response_ids,
            service_tier=service_tier,
            base_url=base_url,
        )
        self.rollouts = {thread_id: self._new_rollout(thread_id)}
        # By thread. Empty for a subagent whose turn is yet to be announced.
        self.running_turns: dict[str, str] = {}
        # Set when the call's own turn has ended, or there is no point in waiting for that.
        self.outcome: Reply | Failed | Stopped | None = None
        self._model = model
        self._completed_turns: list[tuple[str, str]] = []
        self._unfinished_items: set[str] = set()
        self._messages: list[str] = []
        # How many of them were followed by a tool call, and so stand if a request is sent again.
        self._kept_messages = 0
        self._message_is_open = False
        self._refused_logins = 0
        self._rate_limits: Json = {}
        # Why a hook ended the turn early, if one did.
        self._cut_short = ""
        # What our own hook says when it ends the turn.
        self.brake_word = ""

    @property
    def may_have_answered(self) -> bool:
        """Nothing has followed the model's last message, so the turn may be about to end."""
        is_alone = self.running_turns.keys() <= {self.thread_id}
        return is_alone and len(self._messages) > self._kept_messages

    def read(self, method: str, params: Json) -> list[News]:
        thread_id = params.get("threadId", "")
        match method:
            case "turn/started":
                self.running_turns[thread_id] = params["turn"]["id"]
                return self._rollout(thread_id).add_turn(params["turn"]["id"])
            case "turn/completed":
                return self._end_turn(thread_id, params["turn"])
            case "item/started":
                if thread_id == self.thread_id:
                    self._message_is_open = params["item"]["type"] == "agentMessage"
                    if params["item"]["type"] not in _WRITTEN_BY_MODEL:
                        self._kept_messages = len(self._messages)
                return self._start_item(params["item"])
            case "item/completed":
                return self._end_item(thread_id, params["item"])
            case "error":
                if thread_id == self.thread_id:
                    del self._messages[self._kept_messages :]
                return self._read_error(params["error"], params["willRetry"])
            case "hook/completed" if thread_id == self.thread_id:
                return self._end_hook(params["run"])
            case "account/rateLimits/updated":
                self._rate_limits = params["rateLimits"]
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
            self.rollouts[thread_id] = self._new_rollout(thread_id)
        return self.rollouts[thread_id]

    def _end_turn(self, thread_id: str, turn: Json) -> list[News]:
        self.running_turns.pop(thread_id, None)
        is_own = thread_id == self.thread_id
        # A hook can end a turn before its first request.
        if turn["status"] == "completed" and not (is_own and self._cut_short):
            self._completed_turns.append((thread_id, turn["id"]))
        if is_own and self.outcome is None:
            self.outcome = self._outcome_of(turn)
        return [Short("a turn was interrupted")] if turn["status"] == "interrupted" else []

    def _outcome_of(self, turn: Json) -> Reply | Failed | Stopped:
        if turn["status"] != "completed":
            error = turn.get("error") or {"message": f"turn {turn['status']}"}
            return turn_failure(error, self._rate_limits)
        if self.brake_word and self.brake_word in self._cut_short:
            return WOUND_DOWN
        if self._cut_short:
            return failures.failed("codex", FailureKind.REJECTED, self._cut_short)
        if self._message_is_open:
            # Codex drops a message that it cannot read, such as a refusal.
            detail = "the model's last message was refused or could not be read"
            return failures.failed("codex", FailureKind.BAD_REPLY, detail)
        return self.reply()

    def reply(self) -> Reply:
        messages = [text for text in self._messages if text.strip()]
        return Reply(MESSAGE_SEPARATOR.join(messages), self.thread_id, "".join(messages[-1:]))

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
                    self._message_is_open = False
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

    def _end_hook(self, run: Json) -> list[News]:
        # Any other hook that blocks gives the model its reason, and the model goes on.
        blocks_prompt = run["status"] == "blocked" and run["eventName"] == "userPromptSubmit"
        if blocks_prompt or (run["status"] == "stopped" and run["eventName"] != "stop"):
            reason = " ".join(entry["text"] for entry in run["entries"])
            self._cut_short = f"a hook stopped the call: {reason}"
        return []

    def _read_error(self, error: Json, will_retry: bool) -> list[News]:
        if status_of(error) in failures.REFUSED_LOGIN:
            # One retry may follow a refreshed token.
            self._refused_logins += 1
            if self._refused_logins > 1 and self.outcome is None:
                self.outcome = turn_failure(error, self._rate_limits)
        detail = detail_of(error)
        news: list[News] = retrying(detail, "trying again") if will_retry else [notice(detail)]
        return [*news, Short("a connection was lost")] if lost_connection(error) else news
