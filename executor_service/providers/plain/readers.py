"""Reading the streams of the Messages and Chat Completions APIs, without I/O."""

from typing import Any

from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.counts import has_tokens, price_terms, usage_from_chat
from executor_service.providers.messages_response import MessagesResponse
from executor_service.providers.news import NO_USAGE, News, Progress, Short, Transcript
from executor_service.providers.request import Json, Reply
from executor_service.providers.sellers import name_to_price, seller_of
from executor_service.providers.stop_reasons import unfinished_answer
from runtally_api.accounting.v1.events_pb2 import Usage


class MessagesReader:
    def __init__(self, model: str, base_url: str = "") -> None:
        self._model, self._base_url = model, base_url
        self._response: MessagesResponse | None = None
        self._text: list[str] = []

    def read(self, frame: Json, now: float) -> list[News]:
        delta = frame.get("delta") or {}
        match frame.get("type"):
            case "message_start":
                message = frame.get("message") or {}
                response_id, model = message.get("id") or "response", message.get("model") or ""
                self._response = MessagesResponse(
                    response_id,
                    name_to_price(self._model, model),
                    now,
                    assumed=not model,
                    seller=seller_of(base_url=self._base_url, response_id=response_id),
                )
            case "content_block_delta" if text := delta.get("text"):
                self._text.append(text)
                return [Transcript(text), Progress("writing")]
            case "content_block_delta" if delta.get("thinking"):
                return [Progress("thinking")]
        return self._response.read_event(frame) if self._response else []

    def end(self) -> tuple[list[News], Reply | Failed]:
        return _ending(
            "anthropic", self._response.stop_reason if self._response else "", self._text
        )


class ChatReader:
    def __init__(self, model: str, base_url: str = "") -> None:
        self._model, self._base_url = model, base_url
        self._identity = Usage(model=model, model_assumed=True)
        self._usage: Usage | None = None
        self._finish_reason = ""
        self._refused = False
        self._text: list[str] = []

    def read(self, frame: Json, now: float) -> list[News]:
        self._read_identity(frame, now)
        news = [item for choice in frame.get("choices") or () for item in self._read_choice(choice)]
        if isinstance(counts := frame.get("usage"), dict):
            usage = usage_from_chat(counts)
            if has_tokens(usage):
                usage.MergeFrom(self._identity)
                usage.partial = not self._finish_reason
                self._usage = usage
                news.append(usage)
        return news

    def end(self) -> tuple[list[News], Reply | Failed]:
        reason = "refusal" if self._refused and self._finish_reason else self._finish_reason
        news, reply = _ending("openai", reason, self._text)
        return [*news, NO_USAGE] if self._usage is None else news, reply

    def _read_identity(self, frame: Json, now: float) -> None:
        identity = self._identity
        if not identity.response_id:
            identity.response_id = frame.get("id") or "response"
            identity.seller = seller_of(base_url=self._base_url, response_id=identity.response_id)
            identity.time.FromNanoseconds(int(now * 1e9))
        if model := frame.get("model"):
            identity.model, identity.model_assumed = name_to_price(self._model, model), False
        identity.MergeFrom(price_terms(frame))

    def _read_choice(self, choice: Json) -> list[News]:
        delta = choice.get("delta") or {}
        # A gateway may close every stream with "stop", after the real reason.
        if self._finish_reason in ("", "stop"):
            self._finish_reason = str(choice.get("finish_reason") or self._finish_reason)
        if refusal := delta.get("refusal"):
            self._refused = True
            return [Transcript(refusal)]
        content = delta.get("content")
        if text := _text_of(content):
            self._text.append(text)
            return [Transcript(text), Progress("writing")]
        thinks = content or delta.get("reasoning_content") or delta.get("reasoning")
        return [Progress("thinking")] if thinks else []


def _text_of(content: Any) -> Any:
    """Mistral sends a list of parts, of which some are thinking."""
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if part.get("type") == "text")
    return content


def _ending(provider: str, stop_reason: str, text: list[str]) -> tuple[list[News], Reply | Failed]:
    if not stop_reason:
        detail = "the stream ended before the response did"
        return [Short(detail)], failures.disconnected(provider, detail)
    if failure := unfinished_answer(provider, str(stop_reason)):
        return [], failure
    return [Transcript("\n")], Reply("".join(text))
