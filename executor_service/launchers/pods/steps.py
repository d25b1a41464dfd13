"""Outcomes and steps as they travel between an executor and a pod.

Only the pod has its team's secrets. It replaces them with labels in each output that it sends, and
puts them back in what it is sent, so the executor never sees them.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from executor_service.graph.model import RunContext, Step
from executor_service.graph.outcomes import Completed, Ended, Failed, Skipped, Stopped
from executor_service.graph.text import sendable
from executor_service.nodes.sessions import Session
from service_kit.errors import FailedPrecondition
from service_kit.masking import conceal, reveal


class Packed(Struct, frozen=True, omit_defaults=True):
    """An outcome. Exactly one field is set."""

    completed: Completed | None = None
    failed: Failed | None = None
    stopped: Stopped | None = None
    skipped: Skipped | None = None


def pack(outcome: Ended) -> Packed:
    # The copy leaves out what expressions have parsed.
    field: dict[str, Any] = {type(outcome).__name__.lower(): replace(outcome)}
    return Packed(**field)


def unpack(packed: Packed) -> Ended:
    if outcome := packed.completed or packed.failed or packed.stopped or packed.skipped:
        return replace(outcome)
    raise FailedPrecondition("the pod sent an empty outcome")


def pack_concealed(outcome: Ended) -> Packed:
    if isinstance(outcome, Completed):
        outcome = replace(outcome, output=sendable(conceal(outcome.output)))
    elif isinstance(outcome, Failed):
        outcome = replace(outcome, error=sendable(outcome.error))
    return pack(outcome)


def revealed(value: Any) -> Any:
    """A JSON value with the secrets back in its text."""
    if isinstance(value, dict):
        return {key: revealed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [revealed(each) for each in value]
    return (reveal(value) or value) if isinstance(value, str) else value


class _Variable(Struct, frozen=True, omit_defaults=True):
    """One of `Step.variables`."""

    json: Any = None
    session: Session | None = None
    outcomes: dict[str, Packed] | None = None


class StepChange(Struct, frozen=True):
    """A step, as it differs from the last of its run. So each output travels once."""

    outcomes: dict[str, Packed]
    gone: list[str]
    variables: dict[str, _Variable]


class StepSender:
    def __init__(self) -> None:
        self._last: dict[str, Ended] = {}

    def pack(self, step: Step) -> StepChange:
        last, now = self._last, dict(step.outcomes)
        changed = {name: pack(each) for name, each in now.items() if last.get(name) is not each}
        variables = {name: _pack_variable(value) for name, value in step.variables.items()}
        self._last = now
        return StepChange(changed, list(last.keys() - now.keys()), variables)


class StepReceiver:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        # None for one that cannot be revealed.
        self._last: dict[str, Ended | None] = {}

    def unpack(self, change: StepChange) -> Step:
        for name in change.gone:
            self._last.pop(name, None)
        self._last |= {name: _unpack_revealed(each) for name, each in change.outcomes.items()}
        variables = {name: _unpack_variable(each) for name, each in change.variables.items()}
        return Step(self._context, _all_revealed(self._last), variables)


def _pack_variable(value: object) -> _Variable:
    if isinstance(value, Session):
        return _Variable(session=value)
    if isinstance(value, Mapping) and all(isinstance(each, Ended) for each in value.values()):
        return _Variable(outcomes={name: pack(each) for name, each in value.items()})
    if isinstance(value, str | int | float | list | dict | None):
        return _Variable(value)
    raise TypeError(f"a step's variable of type {type(value).__name__} cannot be sent to a pod")


def _unpack_variable(variable: _Variable) -> object:
    if (outcomes := variable.outcomes) is not None:
        return _all_revealed({name: _unpack_revealed(each) for name, each in outcomes.items()})
    return variable.session or revealed(variable.json)


def _unpack_revealed(packed: Packed) -> Ended | None:
    if not isinstance(outcome := unpack(packed), Completed):
        return outcome
    return None if (output := reveal(outcome.output)) is None else replace(outcome, output=output)


def _all_revealed(outcomes: Mapping[str, Ended | None]) -> dict[str, Ended]:
    whole = {name: outcome for name, outcome in outcomes.items() if outcome}
    if lost := sorted(outcomes.keys() - whole.keys()):
        raise FailedPrecondition(
            f"the output of {lost[0]} holds the value of a secret variable that has changed or is "
            f"unset in this pod; set it and resume, or resume with --from {lost[0]}"
        )
    return whole
