"""A stderr that never blocks, even if the terminal is stopped with Ctrl-S or a pipe is full."""

import atexit
import io
import os
import select
import stat
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any, TextIO

_FD = 2
_MOST_QUEUED_BYTES = 4 << 20


class _Queue(io.RawIOBase):
    """A thread does the writing. What comes while the queue is full is counted and dropped."""

    name = "<stderr>"

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queued = bytearray()
        self._dropped_bytes = 0
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _FD

    def isatty(self) -> bool:
        return os.isatty(_FD)

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:  # A forked child has no writing thread.
            return os.write(_FD, data)
        with self._changed:
            if self._dropped_bytes or len(self._queued) >= _MOST_QUEUED_BYTES:
                self._dropped_bytes += len(data)
            else:
                self._queued += data
            if self._thread is None:
                self._thread = threading.Thread(target=self._send, name="stderr", daemon=True)
                self._thread.start()
                atexit.register(self.wait_until_written, None)
            self._changed.notify_all()
        return len(data)

    def wait_until_written(self, seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._queued, seconds)

    def _send(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queued)
                part = self._queued[:65_536]
            try:
                sent = os.write(_FD, part)
            except BlockingIOError:
                select.select([], [_FD], [])
                continue
            except OSError:  # Work goes on when nobody reads about it any more.
                sent = len(part)
            with self._changed:
                del self._queued[:sent]
                if self._dropped_bytes and not self._queued:
                    notice = f"\n[{self._dropped_bytes:,} bytes dropped while stderr was blocked]\n"
                    self._queued, self._dropped_bytes = bytearray(notice.encode()), 0
                self._changed.notify_all()


_queue = _Queue()


def unblocking_stderr() -> TextIO:
    """What to write to instead of `sys.stderr`. A stream that a program put there is kept."""
    return _queued_stream() if sys.stderr is sys.__stderr__ else sys.stderr


def wait_until_written(seconds: float | None = None) -> bool:
    return _queue.wait_until_written(seconds)


@cache
def _queued_stream() -> TextIO:
    with suppress(OSError):
        # A file has no reader to wait for, and a direct write to it survives a crash.
        if not stat.S_ISREG(os.fstat(_FD).st_mode):
            encoding = sys.stderr.encoding
            return io.TextIOWrapper(_queue, encoding, "backslashreplace", write_through=True)
    return sys.stderr
