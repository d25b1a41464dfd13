"""YAML 1.2 values from libyaml's events.

PyYAML's own loaders read YAML 1.1, where `no` is false. They also pass over a repeated key in
silence, put no bound on aliases or nesting, and are several times slower.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import Any

import yaml

from executor_service.workflows.limits import MAX_ALIAS_EXPANSION, MAX_YAML_DEPTH, MAX_YAML_VALUES

# The keys and list positions that lead to a value.
KeyPath = tuple[str | int, ...]

_WORDS: dict[str, object] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_NUMBER = re.compile(
    r"(?P<whole>[-+]?[0-9]{1,100})|(?P<based>0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100})"
    r"|[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?"
)
_TOO_DEEP = f"values are nested more than {MAX_YAML_DEPTH} deep"
# What an aliased value counts for besides its text, so that empty ones are bounded too.
_VALUE_WEIGHT = 16


class YamlError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def parse_yaml(text: str, repeated: Callable[[int, str], None] = lambda line, key: None) -> object:
    """The file's one document. Aliased values are shared, so do not change the result.

    `repeated` is told the line and name of each key that a mapping has twice. The last counts.
    """
    try:
        return _Reader(text, repeated).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise YamlError(line, f"this is not YAML: {error.reason}") from None


def top_level_text(text: str, key: str) -> str:
    """One scalar of a file, read without parsing what follows it. Empty if there is none."""
    with suppress(yaml.YAMLError):
        for path, _, event in islice(_located(text), MAX_YAML_VALUES):
            if path == (key,) or len(path) > MAX_YAML_DEPTH:
                return str(getattr(event, "value", ""))
    return ""


def find_lines(text: str, paths: Sequence[KeyPath]) -> list[int]:
    """The line of each path, or of as much of it as exists, in a text that `parse_yaml` took.

    Only a file with problems pays for positions.
    """
    wanted = {path[:end] for path in paths for end in range(1, len(path) + 1)}
    lines = {path: line for path, line, _ in _located(text) if path in wanted}
    return [
        next((lines[path[:end]] for end in range(len(path), 0, -1) if path[:end] in lines), 1)
        for path in paths
    ]


def _located(text: str) -> Iterator[tuple[KeyPath, int, object]]:
    """The first event of each value, with its path and the line of its key."""
    next_event: Any = yaml.CBaseLoader(text).get_event
    # For each open collection, its path and the next position in it; None if it is a mapping.
    holders: list[tuple[KeyPath, Iterator[int] | None]] = []
    while event := next_event():
        path: KeyPath = ()
        if isinstance(event, yaml.CollectionEndEvent):
            holders.pop()
        elif holders:
            (path, positions), line = holders[-1], event.start_mark.line + 1
            if positions:
                path += (next(positions),)
            elif isinstance(event, yaml.ScalarEvent):
                path, event = (*path, event.value), next_event()
            else:
                return
            yield path, line, event
        if isinstance(event, yaml.CollectionStartEvent):
            holders.append((path, count() if isinstance(event, yaml.SequenceStartEvent) else None))


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> YamlError:
    line = error.problem_mark.line if error.problem_mark else 0
    message = f"this is not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != line:
        message += f" {error.context} that starts on line {error.context_mark.line + 1}"
    nearby = "\n".join(text.split("\n")[max(line - 1, 0) : line + 1])
    if re.search(r"^ *\t", nearby, re.MULTILINE):
        message += "; indent with spaces, not tabs"
    elif "\xa0" in nearby:
        message += "; replace the no-break space (U+00A0) with a plain one"
    return YamlError(line + 1, message)


def _plain_value(text: str) -> object:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] > "9" or not (number := _NUMBER.fullmatch(text)):
        return text
    if number["whole"]:
        return int(text)
    if number["based"]:
        return int(text, 0)
    # As in JSON, `2.0` and `1e4` are whole numbers.
    value = float(text)
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value


def _line_of(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _refuse(event: Any, message: str) -> YamlError:
    return YamlError(_line_of(event), message)


class _Reader:
    def __init__(self, text: str, repeated: Callable[[int, str], None]) -> None:
        self._repeated = repeated
        self._next: Any = yaml.CBaseLoader(text).get_event
        self._anchors: dict[str, object] = {}
        self._extents: dict[int, tuple[int, int, object]] = {}
        self._values = 0
        self._expansion = 0

    def document(self) -> object:
        self._next()
        if type(self._next()) is yaml.StreamEndEvent:
            return None
        value = self._value(self._next(), 0)
        self._next()
        while type(event := self._next()) is not yaml.StreamEndEvent:
            # A closing `---` opens a document with nothing in it.
            if self._value(self._next(), 0) is not None:
                raise _refuse(event, "a second document starts here; a file holds only one")
            self._next()
        return value

    def _value(self, event: Any, depth: int) -> object:
        self._values += 1
        if self._values > MAX_YAML_VALUES:
            raise _refuse(event, f"the file holds more than {MAX_YAML_VALUES:,} values")
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._alias(event, depth)
        tag = event.tag
        if tag and not tag.startswith("tag:yaml.org,2002:"):
            raise _refuse(event, f"{tag} is read as a YAML tag; put text like this in quotes")
        value: object
        if kind is yaml.ScalarEvent:
            typed = not tag.endswith(":str") if tag else event.implicit[0]
            value = _plain_value(event.value) if typed else event.value
        elif depth >= MAX_YAML_DEPTH:
            raise _refuse(event, _TOO_DEEP)
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = items = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                items.append(self._value(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _mapping(self, depth: int) -> dict[str, object]:
        mapping: dict[str, object] = {}
        next_event = self._next
        while type(event := next_event()) is yaml.ScalarEvent:
            key = event.value
            if key in mapping:
                self._repeated(_line_of(event), key)
            mapping[key] = self._value(next_event(), depth)
        if type(event) is not yaml.MappingEndEvent:
            raise _refuse(event, "a key must be text; put text that holds braces in quotes")
        if "<<" in mapping:
            merged = mapping.pop("<<")
            for source in merged if isinstance(merged, list) else [merged]:
                if not isinstance(source, dict):
                    raise _refuse(event, "`<<` merges a mapping or a list of mappings")
                for key, value in source.items():
                    mapping.setdefault(key, value)
        return mapping

    def _alias(self, event: Any, depth: int) -> object:
        if event.anchor not in self._anchors:
            raise _refuse(event, f"*{event.anchor} names no anchor that ends before it")
        value = self._anchors[event.anchor]
        size, height = self._extent(value)
        self._expansion += size
        if self._expansion > MAX_ALIAS_EXPANSION:
            raise _refuse(event, f"aliases expand to more than {MAX_ALIAS_EXPANSION >> 20} MiB")
        if depth + height > MAX_YAML_DEPTH:
            raise _refuse(event, _TOO_DEEP)
        return value

    def _extent(self, value: object) -> tuple[int, int]:
        """The size and depth that a value would have if it were written out."""
        if not isinstance(value, dict | list):
            return _VALUE_WEIGHT + (len(value) if isinstance(value, str) else 0), 0
        if id(value) not in self._extents:
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            extents = [self._extent(part) for part in parts]
            # The value is kept so that its id is not used again.
            self._extents[id(value)] = (
                _VALUE_WEIGHT + sum(size for size, _ in extents),
                1 + max((height for _, height in extents), default=0),
                value,
            )
        return self._extents[id(value)][:2]
