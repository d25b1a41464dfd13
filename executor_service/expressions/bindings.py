"""The values of `with`, which keep their JSON types."""

import re
from collections.abc import Mapping

from msgspec import Struct

from executor_service.expressions.json_values import parse_json
from executor_service.expressions.references import (
    OutputReference,
    Reference,
    VariableReference,
    sole_reference,
)
from executor_service.expressions.scope import Binding, Scope, UnresolvedReference
from executor_service.expressions.templates import Template, parse_template
from executor_service.graph.model import Step
from service_kit.errors import InvalidArgument

_NO_FALLBACK = object()
_EXECUTION_FACT = re.compile(r"\s*\$[\w-]+\.execution\.checkoutStart\s*")


class Constant(Struct, frozen=True):
    """A value that is never scanned for references."""

    constant: object
    scope: Scope = Scope()
    references: tuple[Reference, ...] = ()

    def value(self, step: Step) -> object:
        return self.constant


class StepVariable(Struct, frozen=True):
    """What an enclosing node passed to its body under this key."""

    key: str
    scope: Scope = Scope()
    references: tuple[Reference, ...] = ()

    def value(self, step: Step) -> object:
        return step.variables[self.key]


class _Text(Template, frozen=True):
    def value(self, step: Step) -> object:
        return self.render(step)


class _Whole(Struct, frozen=True):
    reference: Reference
    scope: Scope

    @property
    def references(self) -> tuple[Reference, ...]:
        return (self.reference,)

    def value(self, step: Step) -> object:
        return self.scope.value(self.reference, step)


class _From(_Whole, frozen=True):
    reference: OutputReference
    if_skipped: object

    def value(self, step: Step) -> object:
        if not self.scope.was_skipped(self.reference, step):
            return self.scope.value(self.reference, step)
        if self.if_skipped is _NO_FALLBACK:
            raise UnresolvedReference(
                f"cannot read {self.reference}: node '{self.reference.node}' was skipped; "
                "give the binding an if_skipped value"
            )
        return self.if_skipped


def parse_binding(written: object, scope: Scope, *, literal_objects: bool = False) -> Binding:
    """With `literal_objects`, a mapping is a constant rather than {from, if_skipped}."""
    if isinstance(written, str):
        if _EXECUTION_FACT.fullmatch(written):
            raise InvalidArgument(
                f"{written.strip()} is not supported; record the commit in an earlier bash node"
            )
        if reference := sole_reference(written):
            return _Whole(reference, scope)
        return _Text(parse_template(written, scope).parts, scope)
    if literal_objects or not isinstance(written, Mapping):
        return Constant(written)
    source = written.get("from")
    reference = sole_reference(source) if isinstance(source, str) else None
    if not isinstance(reference, OutputReference) or written.keys() - {"from", "if_skipped"}:
        raise InvalidArgument(
            "a mapping here must be {from: $node.output[.field], if_skipped: VALUE}"
        )
    return _From(reference, scope, written.get("if_skipped", _NO_FALLBACK))


def parse_default(value: object) -> Binding:
    """The default of a block's input, which may use run variables such as $ARTIFACTS_DIR."""
    binding = parse_binding(value, Scope(), literal_objects=True)
    only_variables = all(isinstance(each, VariableReference) for each in binding.references)
    return binding if only_variables else Constant(value)


def items_of(binding: Binding, step: Step) -> list[object]:
    """The JSON array that a binding is, or spells as text."""
    value = binding.value(step)
    items = parse_json(value) if isinstance(value, str) else value
    if not isinstance(items, list):
        source = ", ".join(map(str, binding.references)) or "the value"
        raise UnresolvedReference(f"{source} is not a JSON array")
    return items
