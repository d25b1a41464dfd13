"""`when`: comparisons joined by && and ||."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from executor_service.expressions.references import (
    FIELD_NAME,
    NODE_NAME,
    OutputReference,
    Reference,
    VariableReference,
    sole_reference,
)
from service_kit.errors import InvalidArgument

if TYPE_CHECKING:
    from executor_service.expressions.scope import Scope
    from executor_service.graph.contexts import Step

_COMPARISON = re.compile(
    r"""\s*(?P<subject>\$[\w.-]+)
        \s*(?P<operator>[=!<>]=|[<>])
        \s*(?:'(?P<quoted>[^']*)'|(?P<bare>-?[0-9]+(?:\.[0-9]+)?|true|false))
        \s*(?P<joint>&&|\|\||\Z)""",
    re.VERBOSE,
)
_SHORT_FIELD = re.compile(rf"\$({NODE_NAME})\.({FIELD_NAME})")
_NUMBER = re.compile(r"\s*[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?\s*")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True, slots=True)
class Comparison:
    subject: Reference
    operator: str
    literal: str

    def holds_for(self, text: str) -> bool | None:
        """None if an ordering meets something that is not a number."""
        if self.operator not in _ORDERINGS:
            return (text == self.literal) == (self.operator == "==")
        if not _NUMBER.fullmatch(text) or not _NUMBER.fullmatch(self.literal):
            return None
        return bool(_ORDERINGS[self.operator](float(text), float(self.literal)))


@dataclass(frozen=True, slots=True)
class When:
    # It holds if all the comparisons of any one alternative do.
    alternatives: tuple[tuple[Comparison, ...], ...]
    scope: Scope

    @property
    def references(self) -> tuple[Reference, ...]:
        return tuple(each.subject for alternative in self.alternatives for each in alternative)

    def __call__(self, step: Step) -> bool:
        for alternative in self.alternatives:
            for comparison in alternative:
                holds = comparison.holds_for(self.scope.text(comparison.subject, step))
                if holds is None:
                    return False
                if not holds:
                    break
            else:
                return True
        return False


def parse_when(text: str, scope: Scope) -> When:
    alternatives: list[list[Comparison]] = [[]]
    position = 0
    while True:
        match = _COMPARISON.match(text, position)
        subject = _subject_of(match["subject"]) if match else None
        if match is None or subject is None:
            raise _unparsable(text[position:].strip())
        literal = match["bare"] or match["quoted"]
        alternatives[-1].append(Comparison(subject, match["operator"], literal))
        if not match["joint"]:
            return When(tuple(map(tuple, alternatives)), scope)
        if match["joint"] == "||":
            alternatives.append([])
        position = match.end()


def _subject_of(written: str) -> Reference | None:
    reference = sole_reference(written)
    if reference is None and (short := _SHORT_FIELD.fullmatch(written)):
        return OutputReference(short[1], short[2])
    return None if isinstance(reference, VariableReference) else reference


def _unparsable(rest: str) -> InvalidArgument:
    where = f"at `{rest[:80]}`" if rest else "at its end"
    return InvalidArgument(
        f"the condition does not parse {where}: expected a comparison such as "
        "$node.output.field == 'text', with single quotes and no parentheses"
    )
