"""Follows the fields of a reference into a node's JSON output."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from executor_service.expressions.json_values import text_of

_SCALAR_TYPES = ("string", "number", "integer", "boolean")

# The `properties` of a JSON Schema.
Declared = Mapping[str, Any]


class Reached(NamedTuple):
    value: object
    # The names that are left, since `value` does not have them.
    rest: Sequence[str] = ()
    # Why not. Empty if `value` is text, a number or a boolean, so that they are plain text.
    complaint: str = ""

    def with_rest_as_text(self) -> object:
        return ".".join([text_of(self.value), *self.rest]) if self.rest else self.value


def declared_in(schema: object) -> Declared | None:
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    return properties if isinstance(properties, dict) else None


def follow(
    document: Mapping[str, object], path: Sequence[str], declared: Declared | None
) -> Reached:
    """A declared field that is absent or null is empty, and so is every field within it."""
    value: object = document
    is_absent = False
    for depth, name in enumerate(path):
        rest = path[depth:]
        if not isinstance(value, dict):
            is_scalar = isinstance(value, str | int | float)
            return Reached(value, rest, "" if is_scalar else f"gave no object that holds '{name}'")
        if declared is None:
            if name not in value and not is_absent:
                return Reached(value, rest, f"gave no field '{name}'")
            value = value.get(name, {})
            continue
        if name not in declared:
            return Reached(value, rest, f"declares no field '{name}' in its output_format")
        schema, value = declared[name], value.get(name)
        if is_absent := value is None:
            if _is_scalar(schema):
                return Reached("", rest[1:])
            value = {}
        declared = declared_in(schema)
    return Reached("" if is_absent else value)


def _is_scalar(schema: object) -> bool:
    types = schema.get("type", ()) if isinstance(schema, Mapping) else ()
    return "object" not in types and any(name in types for name in _SCALAR_TYPES)
