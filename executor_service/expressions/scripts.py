"""Inline Python and JavaScript with references in them: fixed code, and values kept apart."""

import re

from msgspec import Struct
from msgspec.structs import replace

from executor_service.expressions.json_values import NOT_JSON, compact_json, parse_json
from executor_service.expressions.references import (
    InputReference,
    Mention,
    OutputReference,
    Reference,
    split_at,
)
from executor_service.expressions.scope import Scope
from executor_service.graph.model import Step

# Only comments that fill a line, since another `#` could be text in an f-string that nests quotes.
_PYTHON_STRING_OR_COMMENT = re.compile(
    r"""^[ \t]*(?P<comment>#[^\n]*)|#[^\n]*"""
    r"""|(?P<quote>"{3}|'{3}|["'])(?:\\.|(?!(?P=quote)).)*+(?P=quote)?""",
    re.MULTILINE | re.DOTALL,
)


class ScriptText(Struct, frozen=True):
    # It asks for a value by the position of its reference.
    code: str
    references: tuple[Reference, ...]
    scope: Scope

    @property
    def has_nested_fields(self) -> bool:
        """If so it must be parsed again with a step, which tells fields from code."""
        return any(isinstance(each, OutputReference) and each.deeper for each in self.references)

    def values(self, step: Step) -> list[tuple[str, bool]]:
        """Each one's text, and whether that text stands for a JSON value where code is expected."""
        found = {reference: self._value(reference, step) for reference in self.references}
        return [found[reference] for reference in self.references]

    def _value(self, reference: Reference, step: Step) -> tuple[str, bool]:
        if isinstance(reference, InputReference) or (
            isinstance(reference, OutputReference) and not reference.field
        ):
            text = self.scope.text(reference, step)
            return text, parse_json(text) is not NOT_JSON
        value = self.scope.value(reference, step)
        return (value, False) if isinstance(value, str) else (compact_json(value), True)


def parse_python(text: str, scope: Scope, step: Step | None = None) -> ScriptText:
    """Each reference becomes a name, which is valid in code, strings and comments alike.

    The interpreter that runs the script finds those names with its own parser, so every kind of
    literal that it knows is covered; see `processes/launchers/python_launcher.py`.
    """
    references: dict[Reference, int] = {}
    mentions = _outside_comments(text, scope.code_mentions(text))
    pieces = [
        part
        if isinstance(part, str)
        else f"_runtally_value_{references.setdefault(part, len(references))}_"
        for part in split_at(text, _fitted(text, mentions, scope, step))
    ]
    return ScriptText("".join(pieces), tuple(references), scope)


def _fitted(code: str, mentions: list[Mention], scope: Scope, step: Step | None) -> list[Mention]:
    """With a step, each ends at the last field that its value has.

    What follows is the script's own code, as in `$a.output.files.length`.
    """
    fitted = []
    for mention in mentions:
        reference, end = mention.reference, mention.end
        if step and isinstance(reference, OutputReference) and reference.deeper:
            names = reference.deeper[:-1] if code.startswith("(", end) else reference.deeper
            unread = len(scope.reach(replace(reference, deeper=names), step).rest)
            reference = replace(reference, deeper=names[: max(len(names) - unread, 0)])
            end = mention.start + len(str(reference))
        fitted.append(Mention(reference, mention.start, end))
    return fitted


def _outside_comments(python: str, mentions: list[Mention]) -> list[Mention]:
    if not mentions:
        return mentions
    comments = bytearray(len(python))
    for match in _PYTHON_STRING_OR_COMMENT.finditer(python):
        if match["comment"]:
            comments[match.start() : match.end()] = b"#" * len(match[0])
    return [mention for mention in mentions if not comments[mention.start]]


def parse_javascript(text: str, scope: Scope, step: Step | None = None) -> ScriptText:
    """TypeScript too."""
    mentions = _fitted(text, scope.code_mentions(text), scope, step)
    if not mentions:
        return ScriptText(text, (), scope)

    from executor_service.expressions.javascript_parser import rewrite_javascript

    return ScriptText(*rewrite_javascript(text, mentions), scope)
