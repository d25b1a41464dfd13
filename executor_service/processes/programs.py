"""The programs that shell and script nodes have running, and the turn of the next to start."""

import asyncio
import resource
import subprocess
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from executor_service.processes.capture import Capture

# Left for databases, sockets, agents, and the programs that are just starting.
_SPARE_DESCRIPTORS = 192
_PIPES_PER_PROGRAM = 2
_TURN_POLL_SECONDS = 0.05

# Cleared while the command is being suspended.
may_start = threading.Event()
may_start.set()


@dataclass(slots=True)
class Program:
    # None until it has started.
    process: subprocess.Popen[bytes] | None = None


_programs: dict[tuple[tuple[str, str], ...], Program] = {}
_waiting: set[tuple[tuple[str, str], ...]] = set()


@asynccontextmanager
async def take_turn(mark: Mapping[str, str]) -> AsyncIterator[Program]:
    """Wait until `ulimit -n` leaves room for another program."""
    key = tuple(mark.items())
    _waiting.add(key)
    try:
        while _programs and not _has_room():
            await asyncio.sleep(_TURN_POLL_SECONDS)
    finally:
        _waiting.discard(key)
    _programs[key] = Program()
    try:
        yield _programs[key]
    finally:
        _programs.pop(key, None)


def _has_room() -> bool:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    used = (len(_programs) + 1) * _PIPES_PER_PROGRAM + len(Capture.left_open)
    spare = min(_SPARE_DESCRIPTORS, limit // 2)
    return limit == resource.RLIM_INFINITY or used + spare <= limit


def program_count() -> int:
    return len(_programs)


def waits_for_turn(mark: Mapping[str, str]) -> bool:
    return tuple(mark.items()) in _waiting


def has_exited(mark: Mapping[str, str]) -> bool:
    """The attempt's program is done, although the event loop may not have heard of it yet."""
    program = _programs.get(tuple(mark.items()))
    return bool(program and program.process and program.process.poll() is not None)


def running_sessions() -> set[int]:
    """Safe to call from any thread."""
    return {each.process.pid for each in list(_programs.values()) if each.process}
