"""Results go to stdout, and everything else to stderr."""

import json
import os
import re
import sys
from collections.abc import Collection, Sequence
from typing import TextIO

# Control characters but tab and newline, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

_reserved: TextIO | None = None


def reserve_stdout() -> None:
    """From here on only `emit` reaches stdout. What other code prints goes to stderr."""
    global _reserved
    if _reserved is None:
        sys.stdout.flush()
        _reserved = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
        os.dup2(2, 1)
        sys.stdout = sys.stderr


def emit(text: str, end: str = "\n") -> None:
    """Write a result. A terminal gets it without control characters, and a pipe as it is."""
    stream = _reserved or sys.stdout
    stream.write((printable(text) if stream.isatty() else text) + end)
    stream.flush()


def emit_json(value: object) -> None:
    emit(json.dumps(value, indent=2))


def tell(text: str) -> None:
    """Write progress, a warning or a hint."""
    print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    tell(f"warning: {text}")


def printable(text: str) -> str:
    """The text without anything that a terminal would obey."""
    return _UNSAFE.sub("", _COLOUR_CODE.sub("", text))


def one_line(text: str, width: int = 200) -> str:
    line = " ".join(printable(text[: width * 20]).split())
    return line if len(line) <= width else line[: width - 1] + "…"


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Lay rows out in columns. Those numbered in `right` are aligned to the right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
