"""The running usage of one response of Anthropic's Messages API, direct or through Claude Code.

One response can hold several billed requests, which `usage.iterations` lists: a compaction, an
advisor's answer, and the try of a model that declined before another took over.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from executor_service.graph.text import sendable
from executor_service.providers.counts import (
    has_tokens,
    price_terms,
    usage_from_messages,
)
from executor_service.providers.news import NO_USAGE, News
from executor_service.providers.request import Json
from executor_service.providers.sellers import seller_of
from runtally_api.accounting.v1.events_pb2 import Usage

_CACHE_LEGS = ("cache_read_input_tokens", "cache_creation_input_tokens")
_INPUT_LEGS = ("input_tokens", *_CACHE_LEGS)
# The types of iteration that write the answer, and those that the top-level figures leave out.
_ANSWERING = ("message", "fallback_message")
_SIDE_REQUESTS = ("compaction", "advisor_message")
# By category, as Anthropic's page "Refusals and fallback pricing" has it.
_FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


class MessagesResponse:
    def __init__(
        self, response_id: str, model: str, now: float, *, assumed: bool = False, seller: str = ""
    ) -> None:
        self._identity = Usage(response_id=response_id, model=model, model_assumed=assumed)
        self._identity.seller = seller or seller_of(response_id=response_id)
        self._identity.time.FromNanoseconds(int(now * 1e9))
        self._counts: dict[str, Any] = {}
        self._output_is_final = False
        self._stop_details: Json | None = None
        # The `fallback` content blocks: one for each model that declined and handed over.
        self._handovers: list[Json] = []
        self.stop_reason = ""
        # The `request-id` header, by which telemetry knows the response.
        self.request_id = ""

    @property
    def usage(self) -> Usage:
        """Of the request that wrote the answer."""
        return self.usages[0]

    @property
    def usages(self) -> list[Usage]:
        """`usage`, and then that of each other request within this response."""
        whole, entries = self._top_level_usage(), self._iterations()
        answering = [entry for entry in entries if entry.get("type") in _ANSWERING]
        side = [entry for entry in entries if entry.get("type") in _SIDE_REQUESTS]
        if _fell_back(answering):
            *others, main = self._usage_of_each_model(answering)
            main.other_fees |= whole.other_fees
            main.partial |= whole.partial
            if 0 < whole.reasoning_tokens <= main.output_tokens:
                main.reasoning_tokens = whole.reasoning_tokens
        else:
            others, main = [], whole
            if self.stop_reason == "refusal":
                _bill_refusal([main], self._stop_details)
        main.other_fees |= len(answering) + len(side) < len(entries)
        others += map(self._usage_of_iteration, side)
        if self.request_id:
            main.aliases.append(sendable(self.request_id))
        for number, other in enumerate(others, 1):
            other.response_id += f":{number}"
        return [main, *others]

    @property
    def usages_in_totals(self) -> list[Usage]:
        """What Claude Code adds to its totals: no compaction, and no model that declined."""
        advice = [entry for entry in self._iterations() if entry.get("type") == "advisor_message"]
        return [self._top_level_usage(), *map(self._usage_of_iteration, advice)]

    def read_event(self, event: Json) -> list[News]:
        """Take any event of the response's stream."""
        match event.get("type"):
            case "message_start":
                return self.update((event.get("message") or {}).get("usage"))
            case "content_block_start":
                self.read_block(event.get("content_block") or {})
            case "message_delta":
                delta = event.get("delta") or {}
                details = delta.get("stop_details") or {}
                return self.update(event.get("usage"), delta.get("stop_reason"), details)
        return []

    def read_block(self, block: Json) -> None:
        if block.get("type") == "fallback":
            self._handovers.append(block)

    def update(
        self, counts: object, stop_reason: str | None = None, stop_details: Json | None = None
    ) -> list[News]:
        """Take the usage of a frame. Only a frame with a stop reason finishes the response.

        `stop_details` is None if the caller cannot see them, and empty if there are none.
        """
        before = self.usages
        if isinstance(counts, Mapping):
            self._counts = _merged(self._counts, counts, stop_reason)
            self._output_is_final |= bool(stop_reason) and counts.get("output_tokens") is not None
        if stop_reason:
            self.stop_reason, self._stop_details = stop_reason, stop_details
        usages = self.usages
        if not any(map(has_tokens, usages)):
            return [NO_USAGE] if stop_reason else []
        return [usage for usage in usages if usage not in before]

    def _top_level_usage(self) -> Usage:
        usage = usage_from_messages(self._counts)
        usage.MergeFrom(self._identity)
        usage.partial |= not self._output_is_final
        return usage

    def _iterations(self) -> list[Json]:
        listed = self._counts.get("iterations")
        return [e for e in listed if isinstance(e, Mapping)] if isinstance(listed, list) else []

    def _usage_of_each_model(self, answering: list[Json]) -> list[Usage]:
        """After a fallback the top-level figures are the last model's, so each entry is read."""
        tries = [
            list(group)
            for _, group in groupby(map(self._usage_of_iteration, answering), lambda u: u.model)
        ]
        for number, declined in enumerate(tries[:-1]):
            handover = self._handovers[number] if number < len(self._handovers) else {}
            _bill_refusal(declined, handover.get("trigger"))
        if self.stop_reason == "refusal":
            _bill_refusal(tries[-1], self._stop_details)
        return [usage for group in tries for usage in group]

    def _usage_of_iteration(self, entry: Json) -> Usage:
        usage = price_terms(self._counts)
        usage.MergeFrom(self._identity)
        usage.MergeFrom(usage_from_messages(entry))
        if model := entry.get("model"):
            usage.model, usage.model_assumed = sendable(str(model)), False
        elif self._handovers and (first := (self._handovers[0].get("from") or {}).get("model")):
            usage.model, usage.model_assumed = sendable(str(first)), True
        return usage


def _fell_back(answering: list[Json]) -> bool:
    models = {str(entry["model"]) for entry in answering if entry.get("model")}
    return len(models) > 1 or any(entry["type"] == "fallback_message" for entry in answering)


def _bill_refusal(usages: list[Usage], details: Json | None) -> None:
    """A refusal before any output is free in some categories. Where that is not known, say so."""
    category = "not known" if details is None else details.get("category")
    wrote = any(usage.output_tokens != 0 or not usage.HasField("output_tokens") for usage in usages)
    if not wrote and category not in _BILLED_REFUSALS:
        for usage in usages:
            usage.unbilled = True
            usage.other_fees |= category not in _FREE_REFUSALS


def _merged(earlier: Json, later: Json, stop_reason: str | None) -> dict[str, Any]:
    """A later frame's figures replace the earlier ones, but a zero may only be a placeholder."""
    output = later.get("output_tokens")
    if not stop_reason and 0 < _whole(output) < _whole(earlier.get("output_tokens")):
        # Claude Code repeats a response's opening figures.
        return dict(earlier)
    given = {name: value for name, value in later.items() if value is not None}
    restated = {**earlier, **given}
    if later.get("iterations"):
        return restated
    merged = _without_placeholders(earlier, given)
    moved_to_cache = any(_whole(later.get(leg)) > _whole(earlier.get(leg)) for leg in _CACHE_LEGS)
    if moved_to_cache or _all_input(restated) >= _all_input(earlier):
        merged |= {leg: given[leg] for leg in _INPUT_LEGS if leg in given}
    if stop_reason == "refusal" and output is not None:
        merged["output_tokens"] = output
    return merged


def _without_placeholders(earlier: Json, later: Json) -> dict[str, Any]:
    merged = dict(earlier)
    for name, new in later.items():
        old = earlier.get(name)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            merged[name] = _without_placeholders(old, new)
        elif new or old is None:
            merged[name] = new
    return merged


def _all_input(counts: Json) -> int:
    return sum(_whole(counts.get(leg)) for leg in _INPUT_LEGS)


def _whole(figure: object) -> int:
    return figure if type(figure) is int else 0
