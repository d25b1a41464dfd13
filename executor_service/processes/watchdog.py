"""Ends an executor's processes when it dies or freezes, so that no agent goes on spending."""

import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from executor_service.processes import MARK_PREFIX
from executor_service.processes.environment import inherited_environment
from executor_service.processes.sentinel import BEAT, FAREWELL

_IGNORE_SIGNALS = "trap '' HUP INT TERM; "
# With no beats to time, a shell can do the waiting, and Python starts only if it has to act.
_WAIT_FOR_DEATH = _IGNORE_SIGNALS + 'read -r farewell || exec "$@"'
_WATCH_BEATS = _IGNORE_SIGNALS + 'exec "$@"'

_started: dict[str, "Watchdog"] = {}


class Watchdog:
    """A process in a session of its own, which holds the far end of a pipe and `hold_fd`.

    It starts with the first mark. Its methods are safe to call from any thread.
    """

    def __init__(self, owner: str, hold_fd: int | None, *, has_beats: bool) -> None:
        self._owner = owner
        self._has_beats = has_beats
        self._held = () if hold_fd is None else (hold_fd,)
        self._mark_name = MARK_PREFIX + os.urandom(8).hex().upper()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        # A sparse file in which byte N is 1 while session N runs a node. It finds a shell that
        # replaced itself with a program and cleared its environment.
        self._register: IO[bytes] | None = None
        self._closed = False
        self._beat_due_at = math.inf

    @property
    def is_overdue(self) -> bool:
        """The next beat is late, so another executor may have taken this one's runs."""
        return time.monotonic() >= self._beat_due_at

    def mark(self, key: str) -> Mapping[str, str]:
        """The environment that marks the processes of one attempt."""
        with self._lock:
            if not self._closed and (self._process is None or self._process.poll() is not None):
                self._start()
        return {self._mark_name: key.encode("unicode_escape").decode()}

    def beat(self, seconds: float) -> None:
        """The next beat is due within `seconds`."""
        self._beat_due_at = time.monotonic() + seconds
        with self._lock:
            if self._process is None or not self._has_beats:
                return
            if self._process.poll() is not None:
                self._start()
            self._pass_beat_on()

    def close(self) -> None:
        """An orderly exit, which ends nothing."""
        with self._lock:
            self._closed = True
            self._say(FAREWELL)
            self._hang_up()
            process, self._process = self._process, None
            register, self._register = self._register, None
            _started.pop(self._mark_name, None)
        if register is not None:
            register.close()
        if process is not None:
            # Until it has gone, `hold_fd` says that this executor is alive.
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=2)

    def _start(self) -> None:
        self._hang_up()
        self._register = self._register or tempfile.TemporaryFile()  # noqa: SIM115
        register_fd = self._register.fileno()
        script = _WATCH_BEATS if self._has_beats else _WAIT_FOR_DEATH
        shell = ["/bin/sh", "-c", script, f"runtally-watchdog {self._owner}"]
        sentinel = [sys.executable, "-P", "-m", "executor_service.processes.sentinel"]
        facts = [self._mark_name, os.getsid(0), register_fd]
        import_path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        self._process = subprocess.Popen(
            [*shell, *sentinel, *map(str, facts)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={**inherited_environment(), "PYTHONPATH": import_path},
            pass_fds=(register_fd, *self._held),
            start_new_session=True,
        )
        assert self._process.stdin is not None
        os.set_blocking(self._process.stdin.fileno(), False)
        _started[self._mark_name] = self
        self._pass_beat_on()

    def _pass_beat_on(self) -> None:
        if self._beat_due_at < math.inf:
            self._say(BEAT % self._beat_due_at)

    def _say(self, message: bytes) -> None:
        if self._process is not None and self._process.stdin is not None:
            with suppress(BrokenPipeError):
                self._process.stdin.write(message)

    def _hang_up(self) -> None:
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()

    def _set_session(self, session: int, running: bool) -> None:
        # On a full disk the mark alone has to do.
        with self._lock, suppress(OSError):
            if self._register is not None:
                os.pwrite(self._register.fileno(), bytes([running]), session)


@contextmanager
def watching_session(mark: Mapping[str, str], session: int) -> Iterator[None]:
    """Have the watchdog that issued `mark` end this session too, whatever its environment."""
    watchdogs = [watchdog for name in mark if (watchdog := _started.get(name))]
    for watchdog in watchdogs:
        watchdog._set_session(session, True)
    try:
        yield
    finally:
        for watchdog in watchdogs:
            watchdog._set_session(session, False)


def mark_names() -> list[str]:
    """The variables that mark the processes of this process's executors."""
    return list(_started)


def _forget_in_forked_child() -> None:
    """A fork that kept the pipe open, as multiprocessing makes, would hide the executor's death."""
    for watchdog in _started.values():
        watchdog._hang_up()
        watchdog._process = None
    _started.clear()


os.register_at_fork(after_in_child=_forget_in_forked_child)
