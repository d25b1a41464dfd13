"""Follows usage files while their scripts run, and notices when a report may have been lost."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from executor_service.processes.programs import running_sessions
from executor_service.processes.usage_file import UsageReader

if TYPE_CHECKING:
    import psutil

    from executor_service.graph.model import Attempt
    from runtally_api.accounting.v1.events_pb2 import Usage

_POLL_SECONDS = 0.02
# With hundreds of files, the pause between rounds grows to this many times a round's length.
_PAUSE_FACTOR = 4
_LONGEST_PAUSE_SECONDS = 0.25

_watches: dict[Path, UsageWatch] = {}
_lock = threading.Lock()
_thread: threading.Thread | None = None


class UsageWatch:
    """Creates the file and passes its reports to the attempt. Calls block."""

    def __init__(self, path: Path, attempt: Attempt) -> None:
        from executor_service.processes.table import NewProcesses

        self.path = path
        self.expects_reports = False
        self._attempt = attempt
        self._reader = UsageReader(path)
        self._reading = threading.Lock()
        self._version: tuple[int, ...] = ()
        self._new_processes = NewProcesses()
        # What the node left running. None until the node has ended.
        self._leftovers: list[psutil.Process] | None = None
        try:
            self._reader.create()
        except OSError:
            attempt.mark_short()
        _start_watching(self)

    @property
    def error(self) -> str:
        """Why the node must fail, if it must."""
        excess = self._reader.excess
        return excess and (
            f"$RUNTALLY_USAGE_FILE is over its limit of {excess}; "
            "append only one JSON line for each model response"
        )

    def finish(self) -> None:
        """Read the rest. The file is followed for as long as a leftover process can add to it."""
        from executor_service.processes.leftovers import find_leftovers, names_usage_file

        leftovers = find_leftovers(self.path, self._new_processes.pids(), running_sessions())
        self._pass_on(self._reader.read_rest)
        self._leftovers = leftovers
        if any(self.expects_reports or names_usage_file(each, self.path) for each in leftovers):
            self._attempt.mark_short()
        if not leftovers:
            self._stop()

    def poll(self, is_full: Callable[[Path], bool]) -> None:
        if self._leftovers and not any(each.is_running() for each in self._leftovers):
            self._stop()
            self._pass_on(self._reader.read_rest)
            return
        try:
            status = self.path.stat()
            if is_full(self.path.parent):
                # A script's append may fail without a trace.
                self._attempt.mark_short()
        except OSError:
            return  # `finish` marks a file that stays unreadable.
        version = (status.st_ino, status.st_size, status.st_mtime_ns)
        if version != self._version:
            self._version = version
            self._pass_on(self._reader.read_new)

    def _pass_on(self, read: Callable[[], Iterator[Usage]]) -> None:
        with self._reading:
            try:
                for usage in read():
                    self.expects_reports = True
                    if self._leftovers:
                        # More may follow after this executor has gone.
                        usage.partial = True
                    self._attempt.report(usage)
            except OSError:
                self._attempt.mark_short()
            if self._reader.overwritten or self._reader.excess:
                self._attempt.mark_short()

    def _stop(self) -> None:
        with _lock:
            _watches.pop(self.path, None)


def expect_reports(path: Path) -> None:
    """Say that the node's code refers to its usage file, so any of its processes may report."""
    if watch := _watches.get(path):
        watch.expects_reports = True


def _start_watching(watch: UsageWatch) -> None:
    global _thread
    with _lock:
        _watches[watch.path] = watch
        if _thread is None:
            _thread = threading.Thread(target=_poll_all, name="runtally-usage", daemon=True)
            _thread.start()


def _poll_all() -> None:
    global _thread
    took = 0.0
    while True:
        time.sleep(min(max(_POLL_SECONDS, took * _PAUSE_FACTOR), _LONGEST_PAUSE_SECONDS))
        with _lock:
            watches = list(_watches.values())
            if not watches:
                _thread = None
                return
        started_at, is_full = time.monotonic(), cache(_is_full)
        for watch in watches:
            watch.poll(is_full)
        took = time.monotonic() - started_at


def _is_full(folder: Path) -> bool:
    disk = os.statvfs(folder)
    # Some network file systems give no sizes at all.
    return disk.f_blocks > 0 and disk.f_bavail == 0
