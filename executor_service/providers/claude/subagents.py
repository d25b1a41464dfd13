"""What is known of the subagents' responses, without I/O.

The stream gives only their opening figures. A subagent's transcript has the final ones, and what
neither has is left to the remainder.
"""

from collections.abc import Iterable

from executor_service.providers.counts import has_tokens
from executor_service.providers.messages_response import MessagesResponse
from executor_service.providers.news import NO_USAGE, News
from executor_service.providers.request import Json


class Subagents:
    def __init__(self) -> None:
        self.responses: dict[str, MessagesResponse] = {}
        # By task id.
        self.unfinished: set[str] = set()
        self._never_retried: set[str] = set()

    @property
    def may_have_retried(self) -> bool:
        return not self._never_retried.issuperset(self.responses)

    def read_message(self, message_id: str, model: str, counts: object, now: float) -> list[News]:
        if message_id not in self.responses:
            # A gateway may give it the id of a response in the main conversation.
            self.responses[message_id] = MessagesResponse(f"subagent:{message_id}", model, now)
        response = self.responses[message_id]
        news = response.update(counts)
        return news if has_tokens(response.usage) else [NO_USAGE]

    def read_transcript(self, lines: Iterable[Json]) -> list[News]:
        """It may be read again when it has grown, and may hold earlier calls' responses."""
        news: list[News] = []
        requests, answered = 0, set()
        for line in lines:
            requests += line.get("type") == "api-request"
            if line.get("type") == "assistant":
                message = line["message"]
                answered.add(message.get("id"))
                response = self.responses.get(message.get("id"))
                # Without a stop reason the figures are the opening ones, or an estimate.
                if response and message.get("stop_reason") and not response.stop_reason:
                    news += response.update(message.get("usage"), message["stop_reason"])
        if requests == len(answered):
            self._never_retried |= answered
        else:
            self._never_retried -= answered
        return news
