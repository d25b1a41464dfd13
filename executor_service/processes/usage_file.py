"""Reading $RUNTALLY_USAGE_FILE: one JSON line per response."""

import asyncio
import json
import math
from collections.abc import Iterator
from pathlib import Path

from executor_service.graph.text import sendable
from executor_service.graph.usage import usage_from_fields
from executor_service.processes.threads import FILE_THREADS
from runtally_api.accounting.v1.events_pb2 import Usage
from service_kit.home import private_opener

MAX_LINES = 100_000
MAX_STRAY_LINES = 1_000
MAX_BYTES = 64 << 20

_BLOCK_BYTES = 256 * 1024
_COMPARED_BYTES = 4096
# A new file begins with this, which JSON ignores. If it is gone, the file was overwritten.
_OPENING = b"\t \t "
# Anthropic's own usage object, whose `input_tokens` leaves these out.
_UNCOUNTED_INPUT = ("cache_read_input_tokens", "cache_creation_input_tokens")
_PRICE_TERMS = ("seller", "service_tier", "speed", "inference_geo")
_TERM_CHARACTERS = 64


async def read_usage_file(path: Path) -> list[Usage]:
    """The reports in a file that a dead executor left."""
    reports = UsageReader(path).read_rest()
    return await asyncio.wrap_future(FILE_THREADS.submit(list, reports))


class UsageReader:
    """A line is named by its position, so reading it again counts nothing twice. Calls block."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The script wrote with `>` where it should append, so reports may have been missed.
        self.overwritten = False
        # The limit that the file has passed, in words. Nothing more is read then.
        self.excess = ""
        self._unfinished: bytes
        # The report of a file that has one line, and how many such reports were overwritten.
        self._only_line = ""
        self._replaced = 0
        self._start_over()

    def create(self) -> None:
        with open(self.path, "wb", opener=private_opener) as file:
            file.write(_OPENING)
        self._first_bytes = self._last_bytes = _OPENING
        self._offset = len(_OPENING)

    def read_new(self) -> Iterator[Usage]:
        """The whole lines that have come since the last call."""
        with self.path.open("rb") as file:
            first_bytes = file.read(len(self._first_bytes))
            file.seek(self._offset - len(self._last_bytes))
            last_bytes = file.read(len(self._last_bytes))
            if (first_bytes, last_bytes) != (self._first_bytes, self._last_bytes):
                self.overwritten = True
                self._start_over()
                file.seek(0)
            while not self.excess and (block := file.read(_BLOCK_BYTES)):
                self._offset += len(block)
                self._first_bytes = self._first_bytes or block[:_COMPARED_BYTES]
                self._last_bytes = block[-_COMPARED_BYTES:]
                *lines, unfinished = (self._unfinished + block).split(b"\n")
                # No report is this long; cut short, it is left out like any other stray line.
                self._unfinished = unfinished[:_BLOCK_BYTES]
                yield from self._parse(lines)
                if self._offset > MAX_BYTES:
                    self.excess = f"{MAX_BYTES >> 20} MiB"

    def read_rest(self) -> Iterator[Usage]:
        """Also a last line with no newline. If it grows later, its whole replaces it."""
        yield from self.read_new()
        if self._unfinished.strip():
            yield from self._parse([self._unfinished])
            self._lines -= 1

    def _start_over(self) -> None:
        self._offset = self._lines = self._stray_lines = 0
        self._first_bytes = self._last_bytes = b""
        self._unfinished = b""

    def _keep_replaced(self, text: str) -> Iterator[Usage]:
        """A script that writes each report with `>` still uses up its budget."""
        if self._lines == 1 and self._only_line not in ("", text):
            self._replaced += 1
            usage = _usage_in(self._only_line)
            usage.response_id = f"overwritten {self._replaced}"
            yield usage
        self._only_line = text if self._lines == 1 else ""

    def _parse(self, lines: list[bytes]) -> Iterator[Usage]:
        for line in lines:
            self._lines += 1
            if self._lines + self._replaced > MAX_LINES:
                self.excess = f"{MAX_LINES:,} lines"
            if self.excess:
                return
            if text := line.lstrip().decode("utf-8-sig", "replace").strip():
                usage = _usage_in(text)
                usage.response_id = f"line {self._lines}"
                if _has_counts(usage):
                    yield from self._keep_replaced(text)
                self._stray_lines += not _has_counts(usage)
                if self._stray_lines > MAX_STRAY_LINES:
                    self.excess = f"{MAX_STRAY_LINES:,} lines that are not usage reports"
                yield usage


def _has_counts(usage: Usage) -> bool:
    counts = (usage.input_tokens, usage.output_tokens)
    given = usage.HasField("input_tokens") and usage.HasField("output_tokens")
    return given and all(count >= 0 and count.is_integer() for count in counts)


def _usage_in(line: str) -> Usage:
    """An unreadable line is a report with bad counts: accounting warns, and marks the total."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        return Usage(input_tokens=math.nan, output_tokens=math.nan)
    usage = usage_from_fields(fields)
    usage.partial = any(map(fields.get, _UNCOUNTED_INPUT))
    usage.unbilled = fields.get("unbilled") is True
    for name in _PRICE_TERMS:
        if fields.get(name):
            setattr(usage, name, sendable(str(fields[name])[:_TERM_CHARACTERS]))
    return usage
