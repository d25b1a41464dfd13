"""Results go to stdout, and everything else to stderr."""

import io
import json
import os
import sys
from typing import TextIO

from runtally.cli import exit_status
from runtally.reports.plain_text import printable
from service_kit.stderr import unblocking_stderr, wait_until_written

_PART_CHARACTERS = 2**20

_reserved: TextIO | None = None


def prepare_streams() -> None:
    # The next file to be opened would take the place of a closed stream, and get its text.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    # Whatever the locale, a file made with `>` is the same, and no text fails.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    sys.stderr = unblocking_stderr()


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
    try:
        if not wait_until_written(0) and os.path.sameopenfile(stream.fileno(), 2):
            wait_until_written()
        text = printable(text) if stream.isatty() else text
        # In parts, since a result can be hundreds of megabytes and writing makes a copy.
        for start in range(0, len(text), _PART_CHARACTERS):
            stream.write(text[start : start + _PART_CHARACTERS])
        stream.write(end)
        stream.flush()
    except OSError as error:
        _discard(stream)
        if isinstance(error, BrokenPipeError):
            sys.exit(exit_status.BROKEN_PIPE)
        tell(f"error: cannot write to stdout: {error.strerror}")
        sys.exit(exit_status.FAILED)


def emit_json(value: object) -> None:
    # Indenting is several times slower, and only people need it.
    emit(json.dumps(value, indent=2 if (_reserved or sys.stdout).isatty() else None))


def tell(text: str, end: str = "\n") -> None:
    """Write progress, a warning or a hint. A run goes on when nobody reads it any more."""
    try:
        print(printable(text), end=end, file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def warn(text: str) -> None:
    tell(f"warning: {text}")


def _discard(stream: TextIO) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
