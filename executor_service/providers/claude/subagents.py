"""What is known of the subagents' responses, without I/O.

The stream gives only their opening figures. A subagent's transcript has the final ones, and what
neither has is left to the remainder.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from executor_service.providers.claude.responses import ClaudeResponse
from executor_service.providers.counts import has_tokens
from executor_service.providers.news import NO_USAGE, News
from executor_service.providers.request import Json

_ENDING_KEYS = ("usage", "stop_reason", "stop_details")


@dataclass(slots=True)
class _Transcript:
    requests: int = 0
    answered: set[str] = field(default_factory=set)


class Subagents:
    def __init__(self) -> None:
        self.responses: dict[str, ClaudeResponse] = {}
        # By task id.
        self.unfinished: set[str] = set()
        # The tool calls that the transcripts have shown.
        self.tool_use_ids: set[str] = set()
        self._transcripts: dict[str, _Transcript] = defaultdict(_Transcript)
        # Finished messages by id. A transcript may be ahead of the stream, and may
        # hold earlier calls' responses, so these count only once the stream has shown them.
        self._endings: dict[str, dict[str, Any]] = {}

    @property
    def may_have_retried(self) -> bool:
        in_one_try = (
            t.answered for t in self._transcripts.values() if t.requests == len(t.answered)
        )
        return not set[str]().union(*in_one_try).issuperset(self.responses)

    def read_message(self, message_id: str, model: str, counts: object, now: float) -> list[News]:
        if message_id not in self.responses:
            # A gateway may give it the id of a response in the main conversation.
            self.responses[message_id] = ClaudeResponse(f"subagent:{message_id}", model, now)
        response = self.responses[message_id]
        news = [] if response.stop_reason else response.update(counts) + self._finish(message_id)
        return news if has_tokens(response.usage) else [NO_USAGE]

    def read_transcript(self, task_id: str, new_lines: Iterable[Json]) -> list[News]:
        transcript = self._transcripts[task_id]
        news: list[News] = []
        for line in new_lines:
            transcript.requests += line.get("type") == "api-request"
            if line.get("type") == "assistant":
                message = line["message"]
                message_id = message.get("id") or ""
                transcript.answered.add(message_id)
                self.tool_use_ids.update(b["id"] for b in message["content"] if "id" in b)
                # Without a stop reason the figures are the opening ones, or an estimate.
                if message.get("stop_reason"):
                    self._endings[message_id] = {key: message.get(key) for key in _ENDING_KEYS}
                    self._endings[message_id] |= {"request_id": line.get("requestId") or ""}
                    news += self._finish(message_id)
        return news

    def _finish(self, message_id: str) -> list[News]:
        response = self.responses.get(message_id)
        if response is None or response.stop_reason or message_id not in self._endings:
            return []
        ending = self._endings.pop(message_id)
        response.request_id = ending["request_id"]
        return response.update(ending["usage"], ending["stop_reason"], ending["stop_details"] or {})
