"""`when`: comparisons joined by && and ||."""

import math
import operator
import re

from msgspec import Struct

from executor_service.expressions.references import (
    FIELD_NAME,
    NODE_NAME,
    InputReference,
    OutputReference,
    Reference,
    VariableReference,
    find_mentions,
    sole_reference,
    split_at,
)
from executor_service.expressions.scope import Scope
from executor_service.expressions.templates import Template
from executor_service.graph.model import Step
from service_kit.errors import FailedPrecondition, InvalidArgument

_COMPARISON = re.compile(
    r"""\s*(?P<subject>\$[\w.-]+)
        \s*(?P<operator>[=!<>]=|[<>])
        \s*(?:'(?P<quoted>[^']*)'|(?P<bare>-?[0-9]+(?:\.[0-9]+)?|true|false|\$INPUTS\.[\w-]+))
        \s*(?P<joint>&&|\|\||\Z)""",
    re.VERBOSE,
)
_SHORT_FIELD = re.compile(rf"\$({NODE_NAME})\.({FIELD_NAME})")
_NUMBER = re.compile(r"\s*[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?\s*")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Comparison(Struct, frozen=True):
    subject: Reference
    operator: str
    literal: Template

    def holds(self, scope: Scope, step: Step) -> bool:
        subject = self.subject
        text, literal = scope.text(subject, step), self.literal.render(step)
        if isinstance(subject, OutputReference) and subject.deeper:
            unread = scope.reach(subject, step).rest
            if unread:
                raise FailedPrecondition(f"cannot read {subject}: no object holds '{unread[0]}'")
        if self.operator not in _ORDERINGS:
            return (text == literal) == (self.operator == "==")
        # There is no value to order, as after a node that was skipped.
        if not (text.strip() and literal.strip()):
            return False
        for each in (text, literal):
            if not (_NUMBER.fullmatch(each) and math.isfinite(float(each))):
                raise FailedPrecondition(
                    f"cannot compare {self.subject} with `{self.operator}`: "
                    f"{each[:80]!r} is not a number"
                )
        return bool(_ORDERINGS[self.operator](float(text), float(literal)))


class When(Struct, frozen=True):
    # It holds if all the comparisons of any one alternative do.
    alternatives: tuple[tuple[Comparison, ...], ...]
    scope: Scope

    @property
    def references(self) -> tuple[Reference, ...]:
        comparisons = (each for alternative in self.alternatives for each in alternative)
        return tuple(
            reference
            for each in comparisons
            for reference in (each.subject, *each.literal.references)
        )

    def __call__(self, step: Step) -> bool:
        return any(
            all(comparison.holds(self.scope, step) for comparison in alternative)
            for alternative in self.alternatives
        )


def parse_when(text: str, scope: Scope) -> When:
    alternatives: list[list[Comparison]] = [[]]
    position = 0
    while True:
        match = _COMPARISON.match(text, position)
        subject = _subject_of(match["subject"]) if match else None
        if match is None or subject is None:
            raise _unparsable(text[position:].strip())
        literal = _literal(match["bare"] or match["quoted"], scope)
        if (match["bare"] or "").startswith("$") and not literal.references:
            raise _unparsable(text[position:].strip())
        alternatives[-1].append(Comparison(subject, match["operator"], literal))
        if not match["joint"]:
            return When(tuple(map(tuple, alternatives)), scope)
        if match["joint"] == "||":
            alternatives.append([])
        position = match.end()


def _literal(written: str, scope: Scope) -> Template:
    """Plain text, but for the inputs of an included block."""
    mentions = find_mentions(written) if scope.in_block else ()
    inputs = [each for each in mentions if isinstance(each.reference, InputReference)]
    return Template(tuple(split_at(written, inputs)), scope)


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
