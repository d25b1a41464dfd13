"""Ending one tree of processes: TERM, a moment to tidy up, then KILL."""

import signal
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from executor_service.processes.table import Mark, ProcessTable

POLL_SECONDS = 0.02
_GRACE_SECONDS = 0.7
# What outlives this many KILLs is another user's, or is stuck in the kernel and will never run.
_KILL_ROUNDS = 20


class TreeEnding:
    def __init__(
        self,
        marks: Iterable[Mark],
        shared_session: int,
        known: Iterable[psutil.Process] = (),
        sessions: Iterable[int] = (),
    ) -> None:
        self._marks = tuple(marks)
        self._shared_session = shared_session
        # Remembered, because a process that loses its parent may have nothing else to show.
        self._known = list(known)
        self._sessions = set(sessions)
        self._kill_at: float | None = None
        self._kills_left = _KILL_ROUNDS

    def find(self, table: ProcessTable) -> list[psutil.Process]:
        entries = table.tree(self._marks, self._known, self._sessions, self._shared_session)
        self._known = [entry.process for entry in entries]
        self._sessions &= {entry.session for entry in entries}
        return self._known

    def advance(self, table: ProcessTable) -> bool:
        """Send the signals that are due. True once there is nothing more to do."""
        alive = self.find(table)
        if self._kill_at is None:
            self._kill_at = time.monotonic() + _GRACE_SECONDS
            send_signals(alive, signal.SIGTERM, signal.SIGCONT)
            # A process that forked and left while the table was read shows only in the next one.
            return False
        if time.monotonic() >= self._kill_at:
            self._kills_left -= 1
            send_signals(alive, signal.SIGKILL)
        return not alive or not self._kills_left


def send_signals(processes: Iterable[psutil.Process], *signals: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for number in signals:
                process.send_signal(number)
