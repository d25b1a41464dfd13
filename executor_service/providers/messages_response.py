"""The running usage of one response of Anthropic's Messages API, direct or through Claude Code."""

from collections.abc import Mapping
from typing import Any

from executor_service.providers.counts import has_tokens, usage_from_messages
from executor_service.providers.news import NO_USAGE, News
from executor_service.providers.request import Json
from runtally_api.accounting.v1.events_pb2 import Usage


class MessagesResponse:
    def __init__(self, response_id: str, model: str, now: float, *, assumed: bool = False) -> None:
        self._identity = Usage(response_id=response_id, model=model, model_assumed=assumed)
        self._identity.time.FromNanoseconds(int(now * 1e9))
        self._counts: dict[str, Any] = {}
        self._output_is_final = False
        self.stop_reason = ""

    @property
    def usage(self) -> Usage:
        usage = usage_from_messages(self._counts)
        usage.MergeFrom(self._identity)
        usage.partial |= not self._output_is_final
        return usage

    def update(self, counts: object, stop_reason: str | None = None) -> list[News]:
        """Take the usage of a frame. Only a frame with a stop reason finishes the response."""
        before = self.usage
        if isinstance(counts, Mapping):
            self._counts = _largest(self._counts, counts)
            self._output_is_final |= bool(stop_reason) and counts.get("output_tokens") is not None
        self.stop_reason = stop_reason or self.stop_reason
        usage = self.usage
        if not has_tokens(usage):
            return [NO_USAGE] if stop_reason else []
        return [] if usage == before else [usage]


def _largest(earlier: Json, later: Json) -> dict[str, Any]:
    """Frames repeat running figures, and may leave legs out or at zero. A bad one is passed on."""
    merged = dict(earlier)
    for name, new in later.items():
        old = earlier.get(name)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            merged[name] = _largest(old, new)
        elif type(old) is int and type(new) is int and min(old, new) >= 0:
            merged[name] = max(old, new)
        elif new is not None:
            merged[name] = new
    return merged
