"""Turns each reference in JavaScript or TypeScript into a call that fetches its value.

Values never enter the source. `processes/launchers/bun_preload.js` defines what is called.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

import tree_sitter_typescript
from tree_sitter import Language, Node, Parser

from executor_service.expressions.references import Mention, Reference, split_at
from service_kit.errors import InvalidArgument

_TYPESCRIPT = Language(tree_sitter_typescript.language_typescript())
_LITERALS = frozenset({"string", "template_string", "regex"})
_COMMENTS = frozenset({"comment", "hash_bang_line"})

# A slice of the source's bytes, and what replaces it.
_Edit = tuple[int, int, str]


def rewrite_javascript(text: str, mentions: Sequence[Mention]) -> tuple[str, tuple[Reference, ...]]:
    source = text.encode()
    masked, spans = _mask(text, mentions)
    root = Parser(_TYPESCRIPT).parse(masked).root_node
    references: dict[Reference, int] = {}
    edits: list[_Edit] = []
    in_literals: dict[Node, list[_Edit]] = defaultdict(list)
    for mention, (start, end) in zip(mentions, spans, strict=True):
        holder = _holder(root.descendant_for_byte_range(start, end))
        if (holder and holder.type in _COMMENTS) or _is_escaped(source, start):
            continue
        index = references.setdefault(mention.reference, len(references))
        if holder is None:
            edits.append((start, end, f"__runtally.value({index})"))
        elif holder.type == "template_string":
            edits.append((start, end, f"${{__runtally.text({index})}}"))
        else:
            fetch = "pattern" if holder.type == "regex" else "text"
            in_literals[holder].append((start, end, f"__runtally.{fetch}({index})"))
    for literal, calls in in_literals.items():
        build = _regex_expression if literal.type == "regex" else _string_expression
        edits.append((literal.start_byte, literal.end_byte, build(source, literal, calls)))
    return "".join(_splice(source, 0, len(source), sorted(edits))), tuple(references)


def _mask(text: str, mentions: Sequence[Mention]) -> tuple[bytes, list[tuple[int, int]]]:
    """The source with an identifier of the same length over each reference, and their slices."""
    masked = bytearray()
    spans = []
    for part in split_at(text, mentions):
        if isinstance(part, str):
            masked += part.encode()
        else:
            spans.append((len(masked), len(masked) + len(str(part))))
            masked += b"$" * len(str(part))
    return bytes(masked), spans


def _holder(node: Node | None) -> Node | None:
    """The literal or comment that a node is directly in, or None if it is code."""
    while node is not None and node.type != "template_substitution":
        if node.type in _LITERALS or node.type in _COMMENTS:
            return node
        node = node.parent
    return None


def _is_escaped(source: bytes, position: int) -> bool:
    start = position
    while source[start - 1 : start] == b"\\":
        start -= 1
    return (position - start) % 2 == 1


def _splice(source: bytes, start: int, end: int, edits: Sequence[_Edit]) -> list[str]:
    """Kept source at the even positions, and replacements at the odd ones."""
    pieces = []
    for edit_start, edit_end, replacement in edits:
        pieces += [source[start:edit_start].decode(), replacement]
        start = edit_end
    return [*pieces, source[start:end].decode()]


def _string_expression(source: bytes, literal: Node, calls: Sequence[_Edit]) -> str:
    parent = literal.parent or literal
    if literal == parent.child_by_field_name("source"):
        raise InvalidArgument("a static import cannot hold a reference; use `await import(...)`")
    quote = chr(source[literal.start_byte])
    pieces = _splice(source, literal.start_byte + 1, literal.end_byte - 1, calls)
    pieces[::2] = [f"{quote}{piece}{quote}" for piece in pieces[::2]]
    # Not parentheses and `+`: at the start of a line they would call the line before.
    expression = f"{pieces[0]}.concat({', '.join(pieces[1:])})"
    names_property = literal in (parent.child_by_field_name(role) for role in ("key", "name"))
    return f"[{expression}]" if names_property else expression


def _regex_expression(source: bytes, literal: Node, calls: Sequence[_Edit]) -> str:
    closing = source.rindex(b"/", literal.start_byte, literal.end_byte)
    pieces = _splice(source, literal.start_byte + 1, closing, calls)
    pieces[::2] = [json.dumps(piece) for piece in pieces[::2]]
    flags = source[closing + 1 : literal.end_byte].decode()
    return f' new RegExp({" + ".join(pieces)}, "{flags}")'
