"""Agent processes that have finished a call, and wait a moment for the run's next one."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar
from weakref import WeakKeyDictionary

from executor_service.graph.model import RunContext

_MOST_IDLE = 4
# After a longer gap, the time that a start takes no longer matters.
_IDLE_SECONDS = 5.0
# A start that takes longer is waiting for something, and no longer holds up the others.
_BUSY_START_SECONDS = 0.5


class Process(Protocol):
    is_reusable: bool
    has_started: asyncio.Event

    @property
    def is_running(self) -> bool: ...

    async def end(self) -> None: ...


_P = TypeVar("_P", bound=Process)
_of_runs: WeakKeyDictionary[RunContext, IdleProcesses] = WeakKeyDictionary()


class IdleProcesses:
    def __init__(self) -> None:
        # The oldest first.
        self._timers: dict[Process, asyncio.TimerHandle] = {}
        self._endings: set[asyncio.Task[None]] = set()
        self._cores = asyncio.Semaphore(os.cpu_count() or 1)
        self._starts: set[asyncio.Task[None]] = set()

    def keep(self, process: Process) -> None:
        loop = asyncio.get_running_loop()
        self._timers[process] = loop.call_later(_IDLE_SECONDS, self._end, process)
        if len(self._timers) > _MOST_IDLE:
            self._end(next(iter(self._timers)))

    async def take_or_make(
        self, kind: type[_P], fits: Callable[[_P], bool], make: Callable[[], _P]
    ) -> _P:
        """A start keeps a core busy, so more starts than cores would only slow each other."""
        if idle := self._take(kind, fits):
            return idle
        await self._cores.acquire()
        if idle := self._take(kind, fits):
            self._cores.release()
            return idle
        process = make()
        self._starts.add(start := asyncio.create_task(self._hold_core(process)))
        start.add_done_callback(self._starts.discard)
        return process

    async def end_all(self) -> None:
        for process in list(self._timers):
            self._end(process)
        if self._endings:
            await asyncio.wait(self._endings)

    def _take(self, kind: type[_P], fits: Callable[[_P], bool]) -> _P | None:
        for each in self._timers:
            if isinstance(each, kind) and each.is_running and each.is_reusable and fits(each):
                self._timers.pop(each).cancel()
                each.is_reusable = False
                return each
        return None

    async def _hold_core(self, process: Process) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(process.has_started.wait(), _BUSY_START_SECONDS)
        self._cores.release()

    def _end(self, process: Process) -> None:
        self._timers.pop(process).cancel()
        self._endings.add(ending := asyncio.create_task(process.end()))
        ending.add_done_callback(self._endings.discard)


def idle_processes_of(run: RunContext) -> IdleProcesses:
    """They end with the invocation."""
    if run not in _of_runs:
        _of_runs[run] = IdleProcesses()
        run.at_end.push_async_callback(_of_runs[run].end_all)
    return _of_runs[run]


def file_versions(folders: Iterable[Path], patterns: Iterable[str]) -> list[tuple[Path, int, int]]:
    """Of the files that a program reads only when it starts, to tell if they change. It blocks."""

    def versions() -> Iterator[tuple[Path, int, int]]:
        for folder in filter(os.path.isdir, folders):
            with suppress(OSError):
                for path in (path for pattern in patterns for path in folder.glob(pattern)):
                    status = path.stat()
                    yield path, status.st_ctime_ns, status.st_size

    return sorted(versions())
