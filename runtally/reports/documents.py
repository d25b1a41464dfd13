"""Writes a document as Markdown or for a terminal. Whatever it holds stays text."""

import re

from runtally.reports.plain_text import aligned, one_line
from runtally.reports.tables import Document, Table

# What starts emphasis, code, a link, a tag, an entity, a cell, a formula or a bare address.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~#@]|(?<![^\W_])_|_(?![^\W_])|\$(?!\d)|:(?=//)|(?<=www)\.", re.IGNORECASE
)


def as_markdown(document: Document) -> str:
    blocks = [f"# {_escaped(document.title)}"]
    blocks.append("\n".join(f"- {name}: {_escaped(value)}" for name, value in document.facts))
    for table in document.tables:
        blocks += [f"## {_escaped(table.title)}", _markdown_table(table) if table.rows else "None."]
    blocks += map(_escaped, document.notes)
    return "\n\n".join(filter(None, blocks))


def as_text(document: Document) -> str:
    blocks = [[one_line(document.title), *aligned(document.facts)]]
    for index, table in enumerate(document.tables):
        if table.rows:
            lines = aligned([table.headers, *table.rows], table.right)
            blocks.append([one_line(table.title), *lines] if index else lines)
    blocks.append([one_line(note) for note in document.notes])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _markdown_table(table: Table) -> str:
    rule = ["--:" if index in table.right else "---" for index in range(len(table.headers))]
    rows = [map(_escaped, table.headers), rule, *(map(_escaped, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))
