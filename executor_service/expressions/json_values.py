"""Reading JSON out of an output, and writing values the way JavaScript does."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

import msgspec

from service_kit.errors import InvalidArgument

NOT_JSON = object()

_FENCE_START = re.compile(r"```(?:json)?[^\S\n]*\n")
# At the start of a line, so that backticks within a JSON string close nothing.
_FENCE_END = re.compile(r"^[^\S\n]*```", re.MULTILINE)
# JavaScript writes half a pair when it has cut a text inside an emoji; msgspec refuses that.
_HALF_PAIR = re.compile(
    r"(\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
)


def parse_json(text: str) -> object:
    """The value that the whole text spells, or NOT_JSON."""
    try:
        return msgspec.json.decode(_HALF_PAIR.sub(lambda found: found[1] or "\ufffd", text))
    except (ValueError, RecursionError):
        return NOT_JSON


def json_in(output: str) -> object:
    """The JSON that an output is, or else holds in its first fenced block, or NOT_JSON."""
    value = parse_json(output)
    start = _FENCE_START.search(output) if value is NOT_JSON else None
    if start and (end := _FENCE_END.search(output, start.end())):
        return parse_json(output[start.end() : end.start()])
    return value


def text_of(value: object) -> str:
    """A string as it is, and anything else as compact JSON."""
    return value if isinstance(value, str) else compact_json(value)


def compact_json(value: object) -> str:
    try:
        return msgspec.json.encode(_with_javascript_numbers(value)).decode()
    except RecursionError:
        raise InvalidArgument("the value is nested too deeply to be written as JSON") from None


def _with_javascript_numbers(value: object) -> object:
    if isinstance(value, float):
        return msgspec.Raw(_javascript_number(value))
    if isinstance(value, list | tuple):
        return [_with_javascript_numbers(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _with_javascript_numbers(item) for key, item in value.items()}
    return value


def _javascript_number(number: float) -> str:
    if not math.isfinite(number):
        return "null"
    if number == 0:
        return "0"
    shortest = Decimal(str(number))
    if 1e-6 <= abs(number) < 1e21:
        return f"{shortest:f}".removesuffix(".0")
    return f"{shortest:e}"
