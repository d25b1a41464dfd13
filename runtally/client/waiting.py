"""Stays with a paused run until it goes on, and settles which process wakes an embedded one.

A woken run gets the environment of the process that woke it. So each process that follows a run
locks a byte of one shared file, and leaves the waking to any process with a better claim.
"""

import asyncio
import fcntl
import time
import zlib
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Protocol, Self

from executor_service.workspaces.locks import open_lock
from runtally.client.connections import Patience, Services
from runtally_api.executor.v1.executor_pb2 import GetRunRequest, Run

_POLL_SECONDS = 0.4
_DUE_POLL_SECONDS = 0.1
# The process with the better claim may have been stopped with Ctrl-Z.
_POLLS_LEFT_TO_OTHERS = 50


class Claim(IntEnum):
    """A process's claim to be the one that wakes a run. The best comes first."""

    # It started, resumed or answered the run.
    STARTER = 0
    WATCHER = 1
    # It sent a signal, or looks for due runs.
    PASSER_BY = 2


# Each run has a byte for each claim, and then one that its background process locks.
_BACKGROUND_BYTE = len(Claim)


def goes_on_by_itself(run: Run) -> bool:
    """It is paused, and needs no person to go on."""
    return run.pause.due or (run.pause.HasField("until") and not run.HasField("gate"))


class _Client(Protocol):
    """What a waiter needs of AsyncClient, which itself uses waiters."""

    home: Path

    @property
    def services(self) -> Services: ...

    @property
    def embedded(self) -> bool: ...

    async def wake(self, run_id: str) -> Sequence[Run]: ...


class Waiter:
    """Other processes know of its claim for the length of a `with` block."""

    def __init__(self, client: _Client, run_id: str, claim: Claim) -> None:
        self._client = client
        self._run_id = run_id
        self._claim = claim

    def __enter__(self) -> Self:
        self._lock(self._claim, fcntl.LOCK_SH)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock(_BACKGROUND_BYTE, fcntl.LOCK_UN)
        self._lock(self._claim, fcntl.LOCK_UN)

    def has_company(self) -> bool:
        """Another process follows the run. Ask outside the `with` block."""
        return any(map(self._is_held, Claim))

    def is_outranked(self) -> bool:
        return any(self._is_held(claim) for claim in Claim if claim < self._claim)

    def become_background_process(self) -> bool:
        """Refused if the run has one already."""
        return self._try_lock(_BACKGROUND_BYTE)

    async def wait_out(self, paused: Run) -> Run:
        """The run once it has left this pause, whoever moved it on."""
        run, polls_while_due = paused, 0
        while (run.status, run.invocation) == (paused.status, paused.invocation):
            seconds = _POLL_SECONDS
            if run.pause.due and self._client.embedded:
                seconds, polls_while_due = _DUE_POLL_SECONDS, polls_while_due + 1
                is_our_turn = polls_while_due > _POLLS_LEFT_TO_OTHERS or not self.is_outranked()
                if is_our_turn and (woken := await self._client.wake(run.run_id)):
                    return woken[0]
            elif (left := run.pause.until.ToMilliseconds() / 1000 - time.time()) > 0:
                # Never one long sleep: its clock would stand still while a laptop sleeps.
                seconds = min(seconds, left + 0.01)
            await asyncio.sleep(seconds)
            run = await self._look()
        return run

    async def _look(self) -> Run:
        services, request = self._client.services, GetRunRequest(run_id=self._run_id, run_only=True)
        return (await Patience(services).retry(lambda: services.executor.GetRun(request))).run

    def _is_held(self, claim: Claim) -> bool:
        if not self._try_lock(claim):
            return True
        self._lock(claim, fcntl.LOCK_UN)
        return False

    def _try_lock(self, byte: int) -> bool:
        try:
            self._lock(byte, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _lock(self, byte: int, mode: int) -> None:
        if self._client.embedded:
            first = zlib.crc32(self._run_id.encode()) * (_BACKGROUND_BYTE + 1)
            fcntl.lockf(_lock_file(self._client.home), mode, 1, first + byte)


@cache
def _lock_file(home: Path) -> int:
    """It stays open, since closing it anywhere would release all of this process's locks."""
    return open_lock(home / "waiters.lock")
