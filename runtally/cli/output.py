"""Results go to stdout, and everything else to stderr."""

import json
import os
import sys
from typing import TextIO

from runtally.reports.plain_text import printable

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
