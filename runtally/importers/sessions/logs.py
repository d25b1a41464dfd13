"""What is remembered of a log file, and reading the lines that it has gained since."""

import io
import json
import sys
import zlib
from collections.abc import Collection, Generator, Iterator
from datetime import datetime
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from runtally.importers.sessions.files import LogFile, as_text
from runtally_api.accounting.v1.events_pb2 import LimitReading, Usage

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Line = TypeVar("Line")
Count = Annotated[int, Meta(ge=0, le=2**50)]
Moment = Annotated[datetime, Meta(tz=True)]

_BLOCK_BYTES = 2**18
_LONGEST_LINE = 2**26
_ENDING_BYTES = 256
_UNREADABLE = "unreadable:"
_UNFINISHED = "unfinished:"


class Log(Struct):
    """Times are Unix milliseconds, here and in the readers."""

    file: LogFile
    # How far it has been read, and a checksum of the last bytes before there.
    offset: int = 0
    ending: int = 0
    session_id: str = ""
    parent_session_id: str = ""
    node_id: str = ""
    project: str = ""
    branch: str = ""
    time: int = 0
    # Where usage may be missing: a time and a reason, by the gap's id.
    gaps: dict[str, tuple[int, str]] = {}


class Findings(Struct):
    """What the new lines of one file held."""

    # By node and response id.
    responses: dict[tuple[str, str], Usage] = {}
    # The responses that a fork copied, by their own session and id.
    copies: dict[tuple[str, str], Usage] = {}
    # The time of each remainder among the responses, by its id.
    remainders: dict[str, int] = {}
    limits: dict[str, LimitReading] = {}
    problems: list[str] = []
    # The file could not be read to its end, and may be readable next time.
    failed: bool = False


def milliseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)


def set_time(timestamp: Any, time: int) -> None:
    timestamp.seconds, timestamp.nanos = time // 1000, time % 1000 * 1_000_000


class LineFormat(Generic[Line]):
    def __init__(self, shape: type[Line], needed_types: Collection[str]) -> None:
        """A line of any other `type` need not fit the shape."""
        self._decoder = msgspec.json.Decoder(shape)
        self._needed_types = needed_types

    def new_lines(self, log: Log, file: LogFile, found: Findings) -> Iterator[list[Line]]:
        """Goes on from where `log` stopped, or from the top if the file is no longer the same."""
        _forget_gaps(log, _UNFINISHED)
        try:
            with _open(file) as stream:
                if not _has_only_grown(log, file, stream):
                    log.offset = stream.seek(0)
                    _forget_gaps(log, _UNREADABLE)
                log.file = file
                yield from self._lines_to_the_end(log, stream, found)
        except FileNotFoundError:
            pass
        except (OSError, EOFError, zstd.ZstdError) as error:
            found.failed = isinstance(error, OSError)
            cause = getattr(error, "strerror", None) or str(error)
            _report(log, file, found, _UNFINISHED, f"the rest cannot be read ({cause})")

    def _lines_to_the_end(
        self, log: Log, stream: io.BufferedIOBase, found: Findings
    ) -> Iterator[list[Line]]:
        while block := stream.read(_BLOCK_BYTES):
            if not block.endswith(b"\n"):
                block += stream.readline(_LONGEST_LINE)
            try:
                lines = self._decoder.decode_lines(block)
            except (ValueError, RecursionError):
                unfinished = yield from self._line_by_line(block, log, found)
                if unfinished:
                    return
            else:
                _advance(log, block)
                yield lines

    def _line_by_line(
        self, block: bytes, log: Log, found: Findings
    ) -> Generator[list[Line], None, bool]:
        """Returns whether it stopped at a last line that may still be being written."""
        for text in io.BytesIO(block):
            try:
                yield self._decode_leniently(text)
            except (ValueError, RecursionError):
                if not text.endswith(b"\n") and len(text) < _LONGEST_LINE:
                    _report(log, log.file, found, _UNFINISHED, "the last line is unfinished")
                    return True
                kind = f"{_UNREADABLE}{zlib.crc32(text):x}:"
                _report(log, log.file, found, kind, "a line cannot be read")
            _advance(log, text)
        return False

    def _decode_leniently(self, text: bytes) -> list[Line]:
        try:
            return self._decoder.decode_lines(text)
        except ValueError:
            # The programs can write half a surrogate pair, which only `json` accepts.
            fields = json.loads(text.decode("utf-8-sig", "replace"))
        if isinstance(fields, dict) and str(fields.get("type")) not in self._needed_types:
            return []
        repaired = json.dumps(fields, ensure_ascii=False).encode(errors="replace")
        return [self._decoder.decode(repaired)]


def _open(file: LogFile) -> io.BufferedIOBase:
    return zstd.ZstdFile(file.path) if file.path.endswith(b".zst") else open(file.path, "rb")


def _has_only_grown(log: Log, file: LogFile, stream: io.BufferedIOBase) -> bool:
    if file.inode != log.file.inode or file.size <= log.file.size or file.path.endswith(b".zst"):
        return False
    start = stream.seek(max(0, log.offset - _ENDING_BYTES))
    return _checksum(stream.read(log.offset - start)) == log.ending


def _advance(log: Log, text: bytes) -> None:
    log.offset += len(text)
    log.ending = _checksum(text[-_ENDING_BYTES:])


def _checksum(ending: bytes) -> int:
    """Of the last line only, since lines are read in blocks of any size."""
    return zlib.crc32(ending[:-1].rpartition(b"\n")[2])


def _forget_gaps(log: Log, kind: str) -> None:
    log.gaps = {name: gap for name, gap in log.gaps.items() if not name.startswith(kind)}


def _report(log: Log, file: LogFile, found: Findings, kind: str, problem: str) -> None:
    # A gap that was closed cannot be opened again, so each state of a file has its own.
    version = file.changed_ns if kind == _UNFINISHED else ""
    name = f"{kind}{version}:{zlib.crc32(file.path.rpartition(b'/')[2]):x}:{log.offset}"
    log.gaps[name] = (log.time, f"in its log, {problem}")
    found.problems.append(f"{as_text(file.path)}, at byte {log.offset:,}: {problem}")
