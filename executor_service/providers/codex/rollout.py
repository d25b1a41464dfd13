"""Reading usage from the lines of a thread's rollout file, without I/O.

Codex writes a record there as each response finishes. Its usage notifications are no substitute:
they wait for the response's tools, repeat, carry no id, and include the thread's earlier turns.
"""

import re
from collections import defaultdict
from datetime import datetime

from executor_service.graph.usage import usage_from_fields
from executor_service.providers.counts import has_tokens
from executor_service.providers.news import NO_USAGE, News
from executor_service.providers.request import Json
from executor_service.providers.sellers import seller_of

_LEG_NAMES = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "cached_input_tokens",
    "cache_write_tokens": "cache_write_input_tokens",
    "reasoning_tokens": "reasoning_output_tokens",
}
_MODEL_ITEMS = frozenset({"reasoning", "function_call", "custom_tool_call"})
_INPUT_ITEMS = frozenset({"function_call_output", "custom_tool_call_output", "message"})
_ABORTED_TOOL = re.compile(r"(Wall time: [\d.]+ seconds\n)?aborted by user( after [\d.]+s)?")


class RolloutReader:
    """A file may hold earlier turns, or a parent thread's. Only those named to `add_turn` count."""

    def __init__(
        self,
        thread_id: str,
        model: str,
        response_ids: set[str],
        *,
        service_tier: str = "",
        base_url: str = "",
    ) -> None:
        """`response_ids` is shared by a call's threads, as a gateway may give them all one id."""
        self._service_tier = service_tier
        self._base_url = base_url
        self._thread_id = thread_id
        self._model = self._calls_model = model
        self._model_assumed = True
        self._our_turns: set[str] = set()
        self._counted_turns: set[str] = set()
        # A turn's lines can be read before its start is announced.
        self._held: dict[str, list[News]] = defaultdict(list)
        self._response_ids = response_ids
        self._turn_id = self._recorded_id = ""
        self._usage_is_due = False
        # A stop ended a tool of the last response, so no request followed that.
        self.ended_in_a_tool = False
        # The last thing that the model wrote is a final message.
        self.ended_with_answer = False

    @property
    def turns_priced_by_file(self) -> frozenset[str]:
        """The file does not say that the server had another model answer."""
        return frozenset(self._our_turns if self._model_assumed else ())

    def add_turn(self, turn_id: str) -> list[News]:
        self._our_turns.add(turn_id)
        return self._held.pop(turn_id, [])

    def reroute(self, model: str) -> None:
        """The server has said that another model is answering."""
        self._model, self._model_assumed = model, False

    def has_counted(self, turn_id: str) -> bool:
        return turn_id in self._counted_turns

    def read(self, line: Json) -> list[News]:
        payload = line.get("payload") or {}
        kind = payload.get("type")
        match line.get("type"):
            case "event_msg" if kind == "task_started":
                news = self.end_response()
                self._turn_id = payload.get("turn_id", "")
                return news
            case "event_msg" if kind == "thread_settings_applied":
                # This is the tier that was configured, which Codex leaves out of its requests
                # if the model lacks it. For the call's own model we know which one is sent.
                if payload["thread_settings"].get("model") != self._calls_model:
                    self._service_tier = payload["thread_settings"].get("service_tier") or ""
            case "compacted":
                # A compaction that the server does leaves no item of the model's.
                self._usage_is_due |= payload.get("compaction_response_id") != self._recorded_id
                return self.end_response()
            case "turn_context" if self._model_assumed:
                self._model = payload.get("model") or self._model
            case "token_usage_record":
                self._usage_is_due, self._recorded_id = False, payload.get("response_id") or ""
                return self._of_turn(payload.get("turn_id", ""), self._usage(line, payload))
            case "response_item" if kind in _MODEL_ITEMS or payload.get("role") == "assistant":
                self._usage_is_due, self.ended_in_a_tool = True, False
                self.ended_with_answer = kind == "message" and payload.get("phase") != "commentary"
            case "response_item" if kind in _INPUT_ITEMS:
                if isinstance(output := payload.get("output"), str):
                    self.ended_in_a_tool |= bool(_ABORTED_TOOL.fullmatch(output))
                return self.end_response()
        return []

    def end_response(self) -> list[News]:
        """The model has stopped writing, so the usage of what it wrote should have been read."""
        was_due, self._usage_is_due = self._usage_is_due, False
        return self._of_turn(self._turn_id, NO_USAGE) if was_due else []

    def _usage(self, line: Json, record: Json) -> News:
        counts = record.get("usage") or {}
        usage = usage_from_fields({leg: counts.get(name) for leg, name in _LEG_NAMES.items()})
        if not has_tokens(usage):
            return NO_USAGE
        response_id = record.get("response_id")
        if not response_id or response_id in self._response_ids:
            response_id = f"{self._thread_id}#{len(self._response_ids)}"
        self._response_ids.add(response_id)
        self._counted_turns.add(record.get("turn_id", ""))
        usage.response_id, usage.session_id = response_id, self._thread_id
        usage.model, usage.model_assumed = self._model, self._model_assumed
        usage.service_tier = self._service_tier
        usage.seller = seller_of(base_url=self._base_url, response_id=response_id)
        usage.time.FromDatetime(datetime.fromisoformat(line["timestamp"]))
        return usage

    def _of_turn(self, turn_id: str, item: News) -> list[News]:
        if turn_id in self._our_turns:
            return [item]
        self._held[turn_id].append(item)
        return []
