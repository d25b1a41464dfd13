"""Checks on an `output_format`."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec

from service_kit.errors import InvalidArgument


def check_schema(schema: Mapping[str, Any]) -> None:
    if complaint := _complaint(msgspec.json.encode(schema)):
        raise InvalidArgument(f"`output_format` is not a valid JSON Schema: {complaint}")


@lru_cache(maxsize=256)
def _complaint(encoded: bytes) -> str:
    from jsonschema import Draft202012Validator, SchemaError, validators

    schema = msgspec.json.decode(encoded)
    validator: Any = Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        validator = validators.validator_for(schema, validator)
    try:
        validator.check_schema(schema)
    except SchemaError as error:
        return f"{error.json_path}: {error.message}"
    return ""


def requires_boolean(schema: Mapping[str, Any] | None, name: str) -> bool:
    match schema:
        case {"properties": {**properties}, "required": [*required]} if name in required:
            declared = properties.get(name)
            return isinstance(declared, dict) and declared.get("type") == "boolean"
    return False
