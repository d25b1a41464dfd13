"""Fitting an `output_format` to APIs that only enforce closed objects with every key required."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from executor_service.providers.request import Json

# What OpenAI's strict mode and Anthropic's structured outputs both accept.
_PORTABLE_KEYWORDS = frozenset(
    {"type", "properties", "required", "additionalProperties", "items", "enum"}
    | {"description", "title"}
)


def fit_schema(prompt: str, schema: Json | None) -> tuple[str, dict[str, Any] | None]:
    """The prompt and the strict schema to send. A schema with no strict form goes in the prompt."""
    if schema is None:
        return prompt, None
    if schema.get("type") == "object" and all(map(_is_portable, _parts(schema))):
        return prompt, _strict(schema)
    instruction = "Give as your final answer only JSON that matches this JSON Schema:"
    return f"{prompt}\n\n{instruction}\n{json.dumps(schema, ensure_ascii=False)}", None


def without_placeholders(value: object, schema: object) -> object:
    """Remove the nulls that stand for optional keys in an answer to a strict schema."""
    if not isinstance(schema, Mapping):
        return value
    if isinstance(value, list):
        return [without_placeholders(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    properties = schema.get("properties", {})
    return {
        key: without_placeholders(item, properties.get(key))
        for key, item in value.items()
        if item is not None or not _gets_placeholder(key, schema)
    }


def _gets_placeholder(key: str, parent: Json) -> bool:
    part = parent.get("properties", {}).get(key)
    if key in parent.get("required", ()) or not isinstance(part, Mapping):
        return False
    return "type" in part and "null" not in part["type"]


def _parts(schema: object) -> Iterator[object]:
    yield schema
    if isinstance(schema, Mapping):
        for part in schema.get("properties", {}).values():
            yield from _parts(part)
        if "items" in schema:
            yield from _parts(schema["items"])


def _is_portable(part: object) -> bool:
    if not isinstance(part, Mapping) or "type" not in part or part.keys() - _PORTABLE_KEYWORDS:
        return False
    if "object" in part["type"]:
        declared = set(part.get("properties", ()))
        is_closed = part.get("additionalProperties", False) is False
        return bool(declared) and is_closed and declared.issuperset(part.get("required", ()))
    return "array" not in part["type"] or "items" in part


def _strict(schema: Json) -> dict[str, Any]:
    strict = dict(schema)
    if "items" in schema:
        strict["items"] = _strict(schema["items"])
    if properties := schema.get("properties"):
        strict["properties"] = {
            key: {"anyOf": [_strict(part), {"type": "null"}]}
            if _gets_placeholder(key, schema)
            else _strict(part)
            for key, part in properties.items()
        }
        strict |= {"required": list(properties), "additionalProperties": False}
    return strict
