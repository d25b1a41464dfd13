"""Lets a process be suspended at a moment when it has no SQLite write open.

Suspended in the middle of one, it would keep the lock that every other command needs.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_writes = 0
_pauses = 0


@contextmanager
def writes_paused() -> Iterator[None]:
    """Blocks until no write is open, and holds new ones back. Use it off the event loop."""
    global _pauses
    try:
        with _changed:
            _pauses += 1
            _changed.wait_for(lambda: not _writes)
        yield
    finally:
        with _changed:
            _pauses -= 1
            _changed.notify_all()


@contextmanager
def writing(*, wait: bool = True) -> Iterator[None]:
    """Goes round each write. During a pause it waits, or else raises BlockingIOError."""
    global _writes
    with _changed:
        while _pauses:
            if not wait:
                raise BlockingIOError("writes are paused")
            _changed.wait()
        _writes += 1
    try:
        yield
    finally:
        with _changed:
            _writes -= 1
            if _pauses:
                _changed.notify_all()
