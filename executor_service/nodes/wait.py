"""`wait`: pauses the run until a time, an event or an answer."""

import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct

from executor_service.expressions.bindings import items_of, parse_binding
from executor_service.expressions.templates import parse_template
from executor_service.graph.model import Control, Decision, Director, Question, Signal, Step
from executor_service.graph.outcomes import Completed, Outcome
from executor_service.nodes import gates
from executor_service.nodes.keys import Milliseconds, NodeKeys, OptionKeys, Text
from executor_service.nodes.kind import NodeKind, Site
from service_kit.errors import InvalidArgument

Form = Literal["message", "approval", "select", "multi_select"]

_TEXT = {"type": "string"}
_CONDITIONS = ("duration_ms", "until", "event", "attention")
_OUTPUT_FIELDS: dict[Form | None, dict[str, object]] = {
    None: {"status": _TEXT, "waited_ms": {"type": "number"}, "event": _TEXT, "payload": {}},
    "message": {"text": _TEXT},
    "approval": {"decision": _TEXT, "text": _TEXT},
    "select": {"decision": _TEXT, "text": _TEXT},
    "multi_select": {"decisions": {"type": "array"}, "text": _TEXT},
}


class WaitSettings(Struct, kw_only=True):
    """Exactly one of `duration_ms`, `until`, `event` and `attention`."""

    duration_ms: Milliseconds | None = None
    until: Text | None = None
    event: Text | None = None
    deadline_ms: Milliseconds | None = None
    attention: Text | None = None
    form: Form | None = None
    options: tuple[OptionKeys, ...] | str | None = None
    # Archon's. It is accepted, and has no effect here.
    labels: dict[str, str] | None = None

    @property
    def answer_form(self) -> Form | None:
        return (self.form or "message") if self.attention else None


class WaitKeys(NodeKeys, kw_only=True):
    """Pauses the run until a time, an event or an answer."""

    wait: WaitSettings


def build(keys: WaitKeys, site: Site) -> Control:
    wait = keys.wait
    if sum(getattr(wait, name) is not None for name in _CONDITIONS) != 1:
        raise InvalidArgument(f"`wait` needs exactly one of {', '.join(_CONDITIONS)}")
    if keys.always_run:
        raise InvalidArgument("a wait cannot have `always_run`")
    if wait.attention:
        return _question(wait, wait.attention, site)
    if wait.form or wait.options is not None:
        raise InvalidArgument("`form` and `options` go with `attention`")
    if bool(wait.event) != bool(wait.deadline_ms):
        raise InvalidArgument("`event` needs `deadline_ms`, which a wait for a time cannot have")
    event = site.reads(parse_template(wait.event or "", site.scope))
    until = site.reads(parse_template(wait.until or "", site.scope))
    if wait.until and not until.references:
        _moment(wait.until)

    async def run(step: Step, director: Director) -> Outcome:
        began, name = director.began_at, event.render(step).strip()
        if wait.event and not name:
            raise InvalidArgument(f"`event` is empty, since {wait.event} gave no text")
        length = wait.duration_ms or wait.deadline_ms
        end = began + length / 1000 if length else _moment(until.render(step))
        ended = await director.wait(end, name)
        if not (ended is None or isinstance(ended, Signal)):
            return ended
        output: dict[str, Any] = {
            "status": "expired" if name and not ended else "satisfied",
            "waited_ms": round(((ended.at if ended else time.time()) - began) * 1000),
        }
        if name:
            output["event"] = name
        if ended and ended.payload:
            output["payload"] = msgspec.Raw(ended.payload)
        return _completed(output)

    return Control(run)


def _moment(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise InvalidArgument(
            f"`until` is {text[:80]!r}; give a time with its zone, such as 2027-01-05T22:00:00Z"
        )
    return moment.timestamp()


def _question(wait: WaitSettings, attention: str, site: Site) -> Control:
    form, message = wait.answer_form, site.reads(parse_template(attention, site.scope))
    if (form in ("select", "multi_select")) != (wait.options is not None):
        raise InvalidArgument(
            "`options` go with the forms `select` and `multi_select`, and only those"
        )
    options_in = _options(wait, site)

    async def run(step: Step, director: Director) -> Outcome:
        options = options_in(step)
        labelled = [f"{option.id}: {option.label}" for option in options if option.label]
        question = Question(
            "\n".join([message.render(step), *labelled]),
            tuple(option.id for option in options),
            several=form == "multi_select",
            timeout_ms=wait.deadline_ms,
        )
        answer = director.ask(question)
        if not isinstance(answer, Decision):
            return answer
        fields = {
            "decision": answer.decision,
            "decisions": answer.decision.split(","),
            "text": answer.comment,
        }
        return _completed({name: fields[name] for name in _OUTPUT_FIELDS[form]})

    return Control(run)


def _options(wait: WaitSettings, site: Site) -> Callable[[Step], tuple[OptionKeys, ...]]:
    given = wait.options
    if not isinstance(given, str):
        ids = (gates.APPROVE, gates.REJECT) if wait.form == "approval" else (gates.APPROVE,)
        fixed = _checked(tuple(OptionKeys(id=each) for each in ids) if given is None else given)
        return lambda _: fixed
    binding = site.reads(parse_binding(given, site.scope))

    def read(step: Step) -> tuple[OptionKeys, ...]:
        try:
            return _checked(msgspec.convert(items_of(binding, step), tuple[OptionKeys, ...]))
        except (msgspec.ValidationError, InvalidArgument) as error:
            raise InvalidArgument(f"{given} is not a list of options: {error}") from None

    return read


def _checked(options: tuple[OptionKeys, ...]) -> tuple[OptionKeys, ...]:
    if not options or len({option.id for option in options}) < len(options):
        raise InvalidArgument("`options` needs at least one entry, and their ids must differ")
    return options


def _completed(fields: Mapping[str, object]) -> Completed:
    return Completed(msgspec.json.encode(fields).decode(), structured=True)


KIND = NodeKind(
    WaitKeys,
    build,
    output_schema=lambda keys: {"properties": _OUTPUT_FIELDS[keys.wait.answer_form]},
    is_question=lambda keys: bool(keys.wait.attention),
    refused=dict.fromkeys(("retry", "output_format"), "a wait's output and tries are fixed"),
)
