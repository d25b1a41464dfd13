"""Outcomes and steps as they travel between an executor and a pod.

Only the pod has its team's secrets. It replaces them with labels in each output that it sends, and
puts them back in what it is sent, so the executor never sees them.
"""

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from executor_service.graph.model import RunContext, Step
from executor_service.graph.outcomes import Completed, Ended, Failed, Skipped, Stopped
from executor_service.graph.text import sendable
from executor_service.nodes.sessions import Session
from service_kit.errors import FailedPrecondition
from service_kit.masking import conceal, reveal

# Each iteration of a loop makes new tables, which would otherwise be kept until the run ends.
_TABLES_KEPT = 32

_Table = dict[str, Ended]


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
    tables: list[int] | None = None


class StepChange(Struct, frozen=True):
    """A step, less what the pod has already.

    A step's outcomes are a chain of tables, one for each enclosing graph, and a table only grows.
    Both sides keep the tables under a number, so only their new entries travel.
    """

    added: dict[int, dict[str, Packed]]
    tables: list[int]
    variables: dict[str, _Variable]
    # The tables that need not be kept after this step.
    dropped: list[int]


class _Sent(NamedTuple):
    number: int
    length: int
    # Holding it keeps its `id` from being used again.
    table: _Table


class StepSender:
    def __init__(self) -> None:
        # By the table's `id`, the least recently used first.
        self._sent: dict[int, _Sent] = {}
        self._numbers = itertools.count()
        self._added: dict[int, dict[str, Packed]] = defaultdict(dict)

    def pack(self, step: Step) -> StepChange:
        variables = {name: self._pack_variable(value) for name, value in step.variables.items()}
        tables = list(map(self._send, _tables_in(step.outcomes)))
        dropped = [self._sent.pop(key).number for key in list(self._sent)[:-_TABLES_KEPT]]
        added, self._added = self._added, defaultdict(dict)
        return StepChange(added, tables, variables, dropped)

    def _pack_variable(self, value: object) -> _Variable:
        if isinstance(value, Session):
            return _Variable(session=value)
        if isinstance(value, ChainMap) or _holds_outcomes(value):
            return _Variable(tables=list(map(self._send, _tables_in(value))))
        if isinstance(value, str | int | float | list | dict | None):
            return _Variable(value)
        raise TypeError(f"a step's variable of type {type(value).__name__} cannot be sent to a pod")

    def _send(self, table: _Table) -> int:
        earlier = self._sent.pop(id(table), None)
        number, length = (earlier.number, earlier.length) if earlier else (next(self._numbers), 0)
        self._sent[id(table)] = _Sent(number, len(table), table)
        newest = list(itertools.islice(reversed(table), len(table) - length))
        self._added[number] |= {name: pack(table[name]) for name in reversed(newest)}
        return number


class StepReceiver:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._tables: dict[int, _Table] = defaultdict(dict)
        # By table, a node whose output cannot be revealed.
        self._lost: dict[int, str] = {}

    def unpack(self, change: StepChange) -> Step:
        for number, added in change.added.items():
            for name, packed in added.items():
                if outcome := _unpack_revealed(packed):
                    self._tables[number][name] = outcome
                else:
                    self._lost.setdefault(number, name)
        try:
            variables = {name: self._variable(each) for name, each in change.variables.items()}
            return Step(self._context, self._chain(change.tables), variables)
        finally:
            for number in change.dropped:
                self._tables.pop(number, None)

    def _variable(self, variable: _Variable) -> object:
        if variable.tables is not None:
            return self._chain(variable.tables)
        return variable.session or revealed(variable.json)

    def _chain(self, numbers: list[int]) -> Mapping[str, Ended]:
        for number in numbers:
            if lost := self._lost.get(number):
                raise FailedPrecondition(
                    f"the output of {lost} holds the value of a secret variable that has changed "
                    f"or is unset in this pod; set it and resume, or resume with --from {lost}"
                )
        return ChainMap(*(self._tables[number] for number in numbers))


def _holds_outcomes(value: object) -> bool:
    return isinstance(value, dict) and isinstance(next(iter(value.values()), None), Ended)


def _tables_in(outcomes: Any) -> list[_Table]:
    if isinstance(outcomes, ChainMap):
        return [table for each in outcomes.maps for table in _tables_in(each)]
    return [outcomes] if outcomes else []


def _unpack_revealed(packed: Packed) -> Ended | None:
    if not isinstance(outcome := unpack(packed), Completed):
        return outcome
    return None if (output := reveal(outcome.output)) is None else replace(outcome, output=output)
