"""Checks parsed YAML against a struct, in words that a workflow's author uses."""

import re
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Struct

from executor_service.workflows.guards import is_guard
from executor_service.workflows.problems import Location, Problems
from executor_service.workflows.yaml_text import KeyPath, YamlError, parse_yaml
from service_kit.errors import InvalidArgument

Shape = TypeVar("Shape", bound=Struct)

_as_set = cache(frozenset[str])

_TYPE_WORDS = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a mapping",
    "null": "nothing",
}


def parse_mapping(file: str, text: str, problems: Problems) -> dict[str, Any]:
    def repeated(line: int, key: str) -> None:
        location = Location(file, line=line)
        if is_guard(key):
            problems.refuse_ignored(location, f"`{key}` is given twice; keep one")
        else:
            problems.warn(location, f"`{key}` is given twice; this one counts")

    try:
        value = parse_yaml(text, repeated)
    except YamlError as error:
        raise InvalidArgument(f"{file}:{error.line}: {error}") from None
    if not isinstance(value, dict | None):
        raise InvalidArgument(f"{file}:1: the file must be a mapping of keys to values")
    return value or {}


def key_names(shape: type[Struct]) -> frozenset[str]:
    return _as_set(shape.__struct_encode_fields__)


def convert(
    raw: object, shape: type[Shape], location: Location, problems: Problems
) -> Shape | None:
    try:
        return msgspec.convert(raw, shape)
    except msgspec.ValidationError as error:
        complaint, _, where = str(error).partition(" - at `$")
        where = where.rstrip("`").lstrip(".")
        path: KeyPath = tuple(
            int(index) if index else key
            for index, key in re.findall(r"\[(\d+)\]|([^.\[\]]+)", where)
        )
        words = _in_plain_words(complaint, shape, path)
        problems.error(location.at(*path), f"`{where}` {words}" if where else words)
        return None


def without_bad_values(
    raw: Mapping[str, Any],
    shape: type[Struct],
    forgiven: Collection[str],
    location: Location,
    problems: Problems,
) -> dict[str, Any]:
    """`raw`, less those of the `forgiven` keys whose values do not fit. Each is reported."""
    kept = dict(raw)
    if convert(raw, shape, location, Problems()) is not None:
        return kept
    for key in (key for key in raw if key in forgiven):
        trial = Problems()
        if convert({key: raw[key]}, _only(shape, key), location, trial) is None:
            complaint = trial.errors[0].message
            if is_guard(key):
                problems.refuse_ignored(location.at(key), complaint)
            else:
                problems.warn(location.at(key), f"{complaint}; it is ignored")
            del kept[key]
    return kept


@cache
def _only(shape: type[Struct], key: str) -> type[Struct]:
    (field,) = (field for field in msgspec.structs.fields(shape) if field.name == key)
    return msgspec.defstruct(key, [(key, field.type)])


def _in_plain_words(complaint: str, shape: type[Struct], path: KeyPath) -> str:
    if missing := re.fullmatch("Object missing required field (.*)", complaint):
        return f"needs {missing[1]}" if path else f"{missing[1]} is missing"
    if wrong := re.fullmatch("Invalid enum value (.*)", complaint):
        key = next(step for step in reversed(path) if isinstance(step, str))
        return f"cannot be {wrong[1]}; use {', '.join(_choices(shape, key))}"
    if complaint.endswith(r"matching regex '\\S'"):
        return "must not be blank"
    if complaint.endswith("of length >= 1"):
        return "must not be empty"
    if not complaint.startswith("Expected "):
        return complaint
    if re.fullmatch(r"Expected `str( \| null)?`, got `(bool|int|float)`", complaint):
        return "must be text; put it in quotes"
    return re.sub(
        r"`([a-z |]+)`",
        lambda types: " or ".join(
            _TYPE_WORDS.get(name, name) for name in types[1].removesuffix(" | null").split(" | ")
        ),
        complaint.replace("Expected", "must be").replace(", got", ", not"),
    )


def _choices(annotation: Any, key: str, under_key: bool = False) -> Iterable[str]:
    """The fixed values that `key` can take, wherever it is within a type."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation) if under_key else ()
    elif isinstance(annotation, type) and issubclass(annotation, Enum):
        yield from (member.value for member in annotation if under_key)
    elif isinstance(annotation, type) and issubclass(annotation, Struct):
        for field in msgspec.structs.fields(annotation):
            yield from _choices(field.type, key, field.encode_name == key)
    else:
        for argument in get_args(annotation):
            yield from _choices(argument, key, under_key)


def check_inner_keys(value: object, raw: Any, location: Location, problems: Problems) -> None:
    """Report what `convert` dropped from the structs within `value`, which it made of `raw`."""
    parts: Iterable[tuple[str | int, object]]
    if isinstance(value, Struct):
        parts = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
    elif isinstance(value, dict):
        parts = value.items()
    else:
        parts = enumerate(value) if isinstance(value, tuple) else ()
    for step, part in parts:
        if not isinstance(part, Struct | dict | tuple) or (type(raw) is dict and step not in raw):
            continue
        if isinstance(part, Struct):
            known, inner = key_names(type(part)), location.at(step)
            # An input's name is the author's, and says nothing about the keys below it.
            section = () if inner.path[0] == "inputs" else inner.path
            for key in (key for key in raw[step] if key not in known):
                problems.unknown_key(inner, key, known, section)
        check_inner_keys(part, raw[step], location.at(step), problems)
