"""A response as Claude Code adds it to its totals, and the names under which it is priced."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from executor_service.providers.counts import has_tokens, usage_from_messages
from executor_service.providers.messages_response import MessagesResponse
from executor_service.providers.news import News
from executor_service.providers.request import Json
from runtally_api.accounting.v1.events_pb2 import Usage

# By Claude Code's name for where its requests go.
SELLERS = {"bedrock": "aws", "mantle": "aws", "vertex": "google", "foundry": "azure"}

# The "model" of the messages that Claude Code writes itself.
SYNTHETIC = "<synthetic>"
# The types of the blocks in which a model calls a tool.
TOOL_CALLS = ("tool_use", "server_tool_use")

_INPUT_LEGS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# What a cloud puts before a model's name, and the date, version and context size after it.
_DECORATION = re.compile(r"^.*anthropic\.|([-@]\d{8})?(-v\d+(:\d+)?)?(\[\w+\])?$")


class ClaudeResponse(MessagesResponse):
    def __init__(self, response_id: str, model: str, now: float) -> None:
        super().__init__(response_id, model, now)
        self._input_counts: dict[str, Any] = {}

    def update(
        self, counts: object, stop_reason: str | None = None, stop_details: Json | None = None
    ) -> list[News]:
        if isinstance(counts, Mapping) and not self.stop_reason:
            # Claude Code keeps an opening input figure that a later frame lowers to zero.
            self._input_counts |= {leg: counts[leg] for leg in _INPUT_LEGS if counts.get(leg)}
        return super().update(counts, stop_reason, stop_details)

    @property
    def totalled(self) -> list[Usage]:
        """Its share of Claude Code's totals."""
        if self.usage.partial:
            return list(filter(has_tokens, [self.usage]))
        own, *advice = self.usages_in_totals
        own.MergeFrom(usage_from_messages(self._input_counts))
        return list(filter(has_tokens, [own, *advice]))


def family(model: str) -> str:
    """Totals are kept under the name that was asked for, and responses carry the maker's."""
    return _DECORATION.sub("", model)


def sell(usage: Usage, seller: str, region: str, asked_for: Iterable[str]) -> Usage:
    """Give a report its seller and region, and the model's name that this seller prices."""
    usage.seller = seller or usage.seller
    usage.inference_geo = region or usage.inference_geo
    if usage.seller == "aws":
        usage.model = bedrock_name(usage.model, asked_for)
    return usage


def bedrock_name(model: str, asked_for: Iterable[str]) -> str:
    """The name that was asked for, which has the region, and so decides Bedrock's price."""
    names = (name for name in asked_for if "anthropic." in name and family(name) == family(model))
    return next(names, model).partition("[")[0]
