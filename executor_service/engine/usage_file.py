"""$RUNTALLY_USAGE_FILE: one JSON line per response, read while the script runs."""

import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

from executor_service.graph.usage import usage_from_fields
from runtally_api.accounting.v1.events_pb2 import Usage

_BLOCK_BYTES = 256 * 1024
# Anthropic's own usage object, whose `input_tokens` leaves these out.
_UNCOUNTED_INPUT = ("cache_read_input_tokens", "cache_creation_input_tokens")


class UsageFile:
    """A line is named by its position, so reading the file again counts nothing twice."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0
        self._checksum = 0
        self._lines = 0
        self._unfinished = b""

    def read_some(self) -> Iterator[Usage]:
        """The whole lines of the next block."""
        block = self._read(self._offset, _BLOCK_BYTES)
        self._offset += len(block)
        self._checksum = zlib.crc32(block, self._checksum)
        *lines, unfinished = (self._unfinished + block).split(b"\n")
        # No report is this long; cut short, it is left out like any other unreadable line.
        self._unfinished = unfinished[:_BLOCK_BYTES]
        yield from self._parse(lines)

    def read_rest(self) -> Iterator[Usage]:
        before = -1
        while self._offset != before:
            before = self._offset
            yield from self.read_some()
        yield from self._parse([self._unfinished])
        self._unfinished = b""

    def was_overwritten(self) -> bool:
        """The script wrote with `>` where it should append, so reports may have been missed."""
        return bool(self._offset) and zlib.crc32(self._read(0, self._offset)) != self._checksum

    def _read(self, offset: int, size: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except FileNotFoundError:
            return b""

    def _parse(self, lines: list[bytes]) -> Iterator[Usage]:
        for line in lines:
            self._lines += 1
            if text := line.decode("utf-8-sig", "replace").strip():
                usage = _usage_in(text)
                usage.response_id = f"line {self._lines}"
                yield usage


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
    return usage
