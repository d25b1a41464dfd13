"""Reading the streams of the Messages and Chat Completions APIs, without I/O."""

from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.counts import has_tokens, usage_from_chat
from executor_service.providers.messages_response import MessagesResponse
from executor_service.providers.news import NO_USAGE, News, Progress, Short, Transcript
from executor_service.providers.request import Json, Reply
from runtally_api.accounting.v1.events_pb2 import Usage

# Stop reasons after which the text is not the whole answer.
_UNFINISHED = frozenset(
    {"max_tokens", "model_context_window_exceeded", "refusal", "length", "content_filter"}
)


class MessagesReader:
    def __init__(self, model: str) -> None:
        self._model = model
        self._response: MessagesResponse | None = None
        self._text: list[str] = []

    def read(self, frame: Json, now: float) -> list[News]:
        delta = frame.get("delta") or {}
        match frame.get("type"):
            case "message_start":
                message = frame.get("message") or {}
                model = message.get("model")
                self._response = MessagesResponse(
                    message.get("id") or "response", model or self._model, now, assumed=not model
                )
                return self._response.update(message.get("usage"))
            case "message_delta" if self._response:
                return self._response.update(frame.get("usage"), delta.get("stop_reason"))
            case "content_block_delta" if text := delta.get("text"):
                self._text.append(text)
                return [Transcript(text), Progress("writing")]
            case "content_block_delta" if delta.get("thinking"):
                return [Progress("thinking")]
        return []

    def end(self) -> tuple[list[News], Reply | Failed]:
        return _ending(
            "anthropic", self._response.stop_reason if self._response else "", self._text
        )


class ChatReader:
    def __init__(self, model: str) -> None:
        self._identity = Usage(model=model, model_assumed=True)
        self._usage: Usage | None = None
        self._finish_reason = ""
        self._text: list[str] = []

    def read(self, frame: Json, now: float) -> list[News]:
        if not self._identity.response_id:
            self._identity.response_id = frame.get("id") or "response"
            self._identity.time.FromNanoseconds(int(now * 1e9))
        if model := frame.get("model"):
            self._identity.model, self._identity.model_assumed = model, False
        news: list[News] = []
        for choice in frame.get("choices") or ():
            delta = choice.get("delta") or {}
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            if text := delta.get("content"):
                self._text.append(text)
                news += [Transcript(text), Progress("writing")]
            elif delta.get("reasoning_content") or delta.get("reasoning"):
                news.append(Progress("thinking"))
        if isinstance(counts := frame.get("usage"), dict):
            usage = usage_from_chat(counts)
            if has_tokens(usage):
                usage.MergeFrom(self._identity)
                usage.partial = not self._finish_reason
                self._usage = usage
                news.append(usage)
        return news

    def end(self) -> tuple[list[News], Reply | Failed]:
        news, reply = _ending("openai", self._finish_reason, self._text)
        return [*news, NO_USAGE] if self._usage is None else news, reply


def _ending(provider: str, stop_reason: str, text: list[str]) -> tuple[list[News], Reply | Failed]:
    if not stop_reason:
        detail = "the stream ended before the response did"
        return [Short(detail)], failures.disconnected(provider, detail)
    if stop_reason in _UNFINISHED:
        return [], Failed(
            f"{provider}: the model stopped before its answer was whole ({stop_reason})"
        )
    return [Transcript("\n")], Reply("".join(text))
