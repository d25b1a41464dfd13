"""Finds the spans that each describe one model response.

Several libraries may trace the same response, one inside another or side by side, and their spans
may arrive in different requests. The innermost span is believed, which is the one that ends first.
"""

import re
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from accounting_service.ledger.reports import is_provider_id
from accounting_service.otlp.agents import CLAUDE_SCOPE
from accounting_service.otlp.limits import MAX_USAGE_RECORDS, check_usage_records
from accounting_service.otlp.observations import Observations
from accounting_service.otlp.records import Attributes, Record
from accounting_service.otlp.span_usage import model_of, usage_of, with_litellm_usage
from runtally_api.accounting.v1.events_pb2 import Usage

_RESPONSE_OPERATIONS = frozenset({"chat", "text_completion", "generate_content", "embeddings"})
_OTHER_OPERATIONS = ("invoke_agent", "invoke_workflow", "create_agent", "execute_tool")
_INVENTED_BY_LITELLM = re.compile(r"chatcmpl-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(slots=True)
class _Response:
    span: Record
    usage: Usage

    @property
    def has_counts(self) -> bool:
        return self.usage.HasField("input_tokens") or self.usage.HasField("output_tokens")


class SpanObserver:
    """Remembers recent responses that have an id, to recognise a second span of one that has none.

    OpenInference's span of a stream has no id, and is not even in the trace of the SDK's span.
    """

    def __init__(self) -> None:
        self._recent_ends: OrderedDict[tuple[str, str, float, float], int] = OrderedDict()

    def observe(self, spans: Iterable[Record]) -> Observations:
        responses = []
        for span in spans:
            if response := _response_in(span):
                responses.append(response)
                check_usage_records(len(responses))
        found = Observations()
        for response in _innermost(responses):
            span = response.span
            if not span.trace_id:
                found.rejected["a span with usage has no trace id"] += 1
            elif not self._repeats_recent(response):
                # A trace has the nested spans of a response, while only some name the conversation.
                found.add(span, "otlp", span.trace_id, usage=response.usage)
        return found

    def _repeats_recent(self, response: _Response) -> bool:
        """Whether the same service finished a response with the same counts during this span."""
        span, usage, ends = response.span, response.usage, self._recent_ends
        service = span.resource.text("service.name")
        key = (service, usage.model, usage.input_tokens, usage.output_tokens)
        if not is_provider_id(usage.response_id):
            has_no_id = usage.response_id == _name_of(span.span_id)
            return has_no_id and 0 < span.start_time <= ends.get(key, 0) <= span.time
        ends[key] = span.time
        ends.move_to_end(key)
        if len(ends) > MAX_USAGE_RECORDS:
            ends.popitem(last=False)
        return False


def _response_in(span: Record) -> _Response | None:
    # The agents' spans repeat their log events, and less exactly.
    if span.scope.startswith((CLAUDE_SCOPE, "codex")) or span.name.startswith("claude_code."):
        return None
    given = with_litellm_usage(span.attributes)
    operation = given.text("gen_ai.operation.name")
    kind = given.text("openinference.span.kind")
    if operation:
        is_response = operation in _RESPONSE_OPERATIONS
    elif kind:
        is_response = kind in ("LLM", "EMBEDDING")
    else:
        is_response = bool(model_of(given)) and not span.name.startswith(_OTHER_OPERATIONS)
    if not is_response:
        return None

    usage = usage_of(given, embeds=operation == "embeddings" or kind == "EMBEDDING")
    response, stated_id = _Response(span, usage), _stated_id(given)
    # A model call without counts makes the total a lower bound, unless the provider refused it.
    if not (response.has_counts or stated_id) and (span.failed or not (operation or kind)):
        return None
    usage.partial = span.failed
    if is_provider_id(stated_id):
        usage.response_id = stated_id
    elif stated_id:
        # Local servers and gateways give different responses the same id.
        usage.response_id = f"{stated_id}:{usage.input_tokens:.0f}"
    else:
        usage.response_id = _name_of(span.span_id or span.digest(usage.input_tokens))
    if response.has_counts and span.parent_span_id:
        # The ledger drops a response that another has as its alias.
        usage.aliases.append(_name_of(span.parent_span_id))
    return response


def _name_of(span_id: str) -> str:
    return f"span:{span_id}"


def _stated_id(given: Attributes) -> str:
    stated = given.text("gen_ai.response.id")
    return "" if "litellm.call_id" in given and _INVENTED_BY_LITELLM.fullmatch(stated) else stated


def _innermost(responses: list[_Response]) -> list[_Response]:
    """Leaves out each span that says again what another in this request says."""
    by_span = {(each.span.trace_id, each.span.span_id): each for each in responses}
    repeats = set()
    for child in responses:
        span = child.span
        parent = span.parent_span_id and by_span.get((span.trace_id, span.parent_span_id))
        if not parent or parent is child:
            continue
        if not child.has_counts:
            if parent.has_counts:
                repeats.add(id(child))
        elif _repeats(parent, child):
            repeats.add(id(parent))
            child.usage.session_id = child.usage.session_id or parent.usage.session_id

    first: dict[tuple[str, str], _Response] = {}
    for each in sorted(responses, key=lambda each: (not each.has_counts, each.span.time)):
        name = each.usage.response_id
        if id(each) not in repeats:
            first.setdefault(("" if is_provider_id(name) else each.span.trace_id, name), each)
    return list(first.values())


def _repeats(parent: _Response, child: _Response) -> bool:
    outer, inner = parent.usage, child.usage
    if outer.response_id in inner.aliases or outer.response_id == inner.response_id:
        return True
    # Frameworks make up ids of their own.
    return not is_provider_id(outer.response_id) and outer.input_tokens == inner.input_tokens
