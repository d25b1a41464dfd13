"""Results go to stdout, and everything else to stderr."""

import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from runtally.cli import exit_status
from runtally.reports.plain_text import printable
from service_kit.stderr import unblocking_stderr, wait_until_written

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
    emit_parts([text, end])


def emit_parts(parts: Iterable[str]) -> None:
    with _stdout() as stream:
        stream.writelines(map(printable, parts) if stream.isatty() else parts)


def emit_bytes(content: bytes) -> None:
    """Not for a terminal, which would obey control characters."""
    with _stdout() as stream:
        stream.buffer.write(content)


def emit_json(value: object) -> None:
    """In parts, since a run's outputs can add up to hundreds of megabytes."""
    # Indenting is several times slower, and only people need it.
    for_a_person = (_reserved or sys.stdout).isatty()
    emit_parts(indented_json(value) if for_a_person else _plain_json(value, levels=2))
    emit("")


def indented_json(value: object) -> Iterator[str]:
    return json.JSONEncoder(indent=2).iterencode(value)


def _plain_json(value: object, levels: int) -> Iterator[str]:
    """What `json.dumps` gives, with a part for each item of the outer lists and objects."""
    if levels and isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: "
            yield from _plain_json(item, levels - 1)
        yield "}"
    elif levels and isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            yield f"{', ' if index else ''}{json.dumps(item)}"
        yield "]"
    else:
        yield json.dumps(value)


@contextmanager
def _stdout() -> Iterator[TextIO]:
    """Ends the command if what is written in the block cannot be delivered."""
    stream = _reserved or sys.stdout
    try:
        # Progress that is still queued for the same terminal or file comes first.
        if not wait_until_written(0) and os.path.sameopenfile(stream.fileno(), 2):
            wait_until_written()
        yield stream
        stream.flush()
    except OSError as error:
        _discard(stream)
        if isinstance(error, BrokenPipeError):
            sys.exit(exit_status.BROKEN_PIPE)
        tell(f"error: cannot write to stdout: {error.strerror}")
        sys.exit(exit_status.FAILED)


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
