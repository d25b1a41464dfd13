"""Errors and warnings about a file, gathered so that several can be reported at once."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec import Struct, field

from executor_service.nodes.kind import Unsupported
from executor_service.workflows.guards import is_guard
from executor_service.workflows.yaml_text import KeyPath, find_lines
from service_kit.errors import InvalidArgument

_MOST_ERRORS = 15
_MOST_WARNINGS = 50
_LONGEST_MESSAGE = 400


class Location(NamedTuple):
    file: str
    path: KeyPath = ()
    node: str = ""
    # If it is known without `path`.
    line: int = 0

    def at(self, *steps: str | int) -> Location:
        return Location(self.file, self.path + steps, self.node)


class _Problem(Struct, frozen=True):
    location: Location
    message: str
    # A word that may be misspelt, and what it could be. Compared only if the problem is shown.
    word: str = ""
    choices: Collection[str] = ()


def suggestion(word: str, choices: Collection[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(word[:_LONGEST_MESSAGE], choices, n=1, cutoff=0.7)
    return f"; did you mean `{close[0]}`?" if close else ""


class Problems(Struct):
    # The first release only warned of `refusals`, and the runs that it started must go on.
    first_release: bool = False
    refusals: list[_Problem] = field(default_factory=list)
    errors: list[_Problem] = field(default_factory=list)
    warnings: list[_Problem] = field(default_factory=list)
    unsupported: set[str] = field(default_factory=set)
    _added: set[int] = field(default_factory=set)

    def error(
        self, location: Location, message: str, word: str = "", choices: Collection[str] = ()
    ) -> None:
        self.errors.append(_Problem(location, message, word, choices))

    def refuse(self, location: Location, error: InvalidArgument) -> None:
        if isinstance(error, Unsupported):
            # Said once, since a workflow's provider would be refused on each of its nodes.
            if str(error) in self.unsupported:
                return
            self.unsupported.add(str(error))
        self.error(location, str(error))

    def warn(
        self, location: Location, message: str, word: str = "", choices: Collection[str] = ()
    ) -> None:
        self.warnings.append(_Problem(location, message, word, choices))

    def refuse_ignored(
        self, location: Location, message: str, word: str = "", choices: Collection[str] = ()
    ) -> None:
        """For something that should limit or guard a run, and would not."""
        self.refusals.append(_Problem(location, message, word, choices))

    def unknown_key(
        self, location: Location, key: str, known: Collection[str], section: KeyPath = ()
    ) -> None:
        if is_guard(key, section):
            message = f"unknown key `{key}` would limit or guard nothing"
            self.refuse_ignored(location.at(key), message, key, known)
        else:
            self.warn(location.at(key), f"unknown key `{key}` is ignored", key, known)

    def add_once(self, other: Problems) -> None:
        if id(other) in self._added:
            return
        self._added.add(id(other))
        self.errors += other.errors
        self.warnings += other.warnings
        self.refusals += other.refusals
        self.unsupported |= other.unsupported

    def raise_errors(self, texts: Mapping[str, str]) -> None:
        refusals = [] if self.first_release else self.refusals
        if self.errors or refusals:
            report = "\n".join(_render(self.errors + refusals, _MOST_ERRORS, texts))
            raise Unsupported(report) if self.unsupported or refusals else InvalidArgument(report)

    def warning_lines(self, texts: Mapping[str, str]) -> tuple[str, ...]:
        return tuple(_render(self.refusals + self.warnings, _MOST_WARNINGS, texts))


def _render(problems: list[_Problem], most: int, texts: Mapping[str, str]) -> list[str]:
    # A block that is included twice has each of its problems twice.
    distinct = list({(problem.location, problem.message): problem for problem in problems}.values())
    shown = distinct[:most]
    lines = []
    for file in dict.fromkeys(problem.location.file for problem in shown):
        own = [problem for problem in shown if problem.location.file == file]
        numbers = find_lines(texts[file], [problem.location.path for problem in own])
        numbers = [
            problem.location.line or line for problem, line in zip(own, numbers, strict=True)
        ]
        for number, problem in sorted(zip(numbers, own, strict=True), key=lambda pair: pair[0]):
            node = f"node `{problem.location.node}`: " if problem.location.node else ""
            message = (node + problem.message)[:_LONGEST_MESSAGE]
            hint = suggestion(problem.word, problem.choices) if problem.word else ""
            lines.append(f"{file}:{number}: {message}{hint}")
    if len(distinct) > most:
        lines.append(f"and {len(distinct) - most:,} more")
    return lines
