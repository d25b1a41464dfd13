"""Text with references in it, such as a prompt."""

from msgspec import Struct

from executor_service.expressions.references import (
    OutputReference,
    Reference,
    find_mentions,
    split_at,
)
from executor_service.expressions.scope import Scope
from executor_service.graph.model import Step


class Template(Struct, frozen=True):
    parts: tuple[str | Reference, ...]
    scope: Scope

    @property
    def references(self) -> tuple[Reference, ...]:
        return tuple(part for part in self.parts if not isinstance(part, str))

    def render(self, step: Step) -> str:
        """What is inserted is never scanned for references again."""
        return "".join([self._text(part, step) for part in self.parts])

    def _text(self, part: str | Reference, step: Step) -> str:
        if isinstance(part, str):
            return part
        # Command files are shared between workflows, and some describe the syntax itself.
        if isinstance(part, OutputReference) and part.node not in self.scope.producers:
            return str(part)
        return self.scope.text(part, step)


def parse_template(text: str, scope: Scope) -> Template:
    mentions = find_mentions(text)
    return Template(tuple(split_at(text, mentions)) if mentions else (text,), scope)
