"""A snapshot of this machine's processes, and which of them belong to an attempt."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import psutil
from msgspec import Struct

from executor_service.processes import MARK_PREFIX

# The name and value of one environment variable.
Mark = tuple[str, str]


class Entry(Struct, frozen=True):
    # It knows its start time, so it never equals or signals a later process with the same pid.
    process: psutil.Process
    parent: int
    session: int
    marks: tuple[Mark, ...]
    zombie: bool


class ProcessTable:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = {entry.process.pid: entry for entry in entries}
        self.marked: dict[Mark, list[int]] = defaultdict(list)
        self._children: dict[int, list[int]] = defaultdict(list)
        self._sessions: dict[int, list[int]] = defaultdict(list)
        for pid, entry in self.entries.items():
            self._children[entry.parent].append(pid)
            self._sessions[entry.session].append(pid)
            for mark in entry.marks:
                self.marked[mark].append(pid)

    def tree(
        self,
        marks: Iterable[Mark],
        known: Iterable[psutil.Process],
        sessions: Iterable[int],
        shared_session: int,
    ) -> list[Entry]:
        """The marked and known processes, their descendants, and the sessions that they began.

        `shared_session` is the executor's own, which the agent programs start in.
        """
        pending = [pid for mark in marks for pid in self.marked.get(mark, ())]
        pending += [each.pid for each in known if self._holds(each)]
        pending += [pid for session in sessions for pid in self._sessions.get(session, ())]
        found: dict[int, Entry] = {}
        # A session whose leader is outside our PID namespace has the id 0.
        visited_sessions = {shared_session, 0}
        while pending:
            pid = pending.pop()
            if pid in found:
                continue
            entry = found[pid] = self.entries[pid]
            pending += self._children.get(pid, ())
            if entry.session not in visited_sessions and self._owns_session(entry):
                visited_sessions.add(entry.session)
                pending += self._sessions[entry.session]
        # Oldest first: a shell whose child died before it would go on to its next command.
        living = (entry for entry in found.values() if not entry.zombie)
        return sorted(living, key=lambda entry: (entry.process.create_time(), entry.process.pid))

    def _holds(self, process: psutil.Process) -> bool:
        entry = self.entries.get(process.pid)
        return entry is not None and entry.process == process

    def _owns_session(self, entry: Entry) -> bool:
        leader = self.entries.get(entry.session)
        return leader is None or leader is entry or leader.zombie


class NewProcesses:
    """Those that start from now on. Reading only them is far quicker than `read_table`."""

    def __init__(self) -> None:
        self._older = set(psutil.pids())

    def pids(self) -> list[int]:
        return sorted(set(psutil.pids()) - self._older)


def read_table() -> ProcessTable:
    entries = []
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            entries.append(_read_entry(psutil.Process(pid)))
    return ProcessTable(entries)


def _read_entry(process: psutil.Process) -> Entry:
    marks: tuple[Mark, ...] = ()
    with process.oneshot():
        with suppress(psutil.Error):
            marks = tuple(
                each for each in process.environ().items() if each[0].startswith(MARK_PREFIX)
            )
        # A process whose main thread has exited shows as a zombie while its other threads run.
        zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return Entry(process, process.ppid(), os.getsid(process.pid), marks, zombie)
