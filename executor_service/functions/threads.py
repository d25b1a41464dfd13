"""A pool of daemon threads for code that blocks, which grows as far as it must.

The standard pool would make a function wait for a free thread, and would keep the process from
exiting while a stopped function runs on.
"""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")
_Job = tuple[asyncio.Future[Any], Callable[[], object]]
_Finished = list[tuple[asyncio.Future[Any], object]]

_IDLE_SECONDS = 30.0


class _Pool:
    """While jobs wait, one more thread is always on its way, so no job can hold up another."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[_Job] = deque()
        # What wakes each idle thread. The last is used first, so that the others can retire.
        self._idle: list[SimpleQueue[None]] = []
        self._is_waking = False
        self._finished: dict[asyncio.AbstractEventLoop, _Finished] = {}

    def add(self, job: _Job) -> None:
        self._jobs.append(job)
        self._wake_one()

    def _wake_one(self) -> None:
        with self._lock:
            if self._is_waking or not self._jobs:
                return
            if self._idle:
                self._idle.pop().put(None)
            else:
                threading.Thread(target=self._serve, name="runtally-call", daemon=True).start()
            self._is_waking = True

    def _serve(self) -> None:
        alarm: SimpleQueue[None] = SimpleQueue()
        while True:
            with self._lock:
                self._is_waking = False
            self._work(alarm)
            try:
                alarm.get(timeout=_IDLE_SECONDS)
            except Empty:
                with self._lock:
                    if alarm in self._idle:
                        self._idle.remove(alarm)
                        return
                # It was chosen just now.
                alarm.get()

    def _work(self, alarm: SimpleQueue[None]) -> None:
        job = self._take(alarm)
        while job:
            future, work = job
            # If the system has no more threads to give, the other jobs wait for this one.
            with suppress(RuntimeError):
                self._wake_one()
            result = work()
            # Before the caller wakes, so that its next job finds this thread idle.
            job = self._take(alarm)
            self._finish(future, result)

    def _take(self, alarm: SimpleQueue[None]) -> _Job | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._idle.append(alarm)
            return None

    def _finish(self, future: asyncio.Future[Any], result: object) -> None:
        loop = future.get_loop()
        with self._lock:
            finished = self._finished.setdefault(loop, [])
            finished.append((future, result))
            is_first = len(finished) == 1
        if is_first:
            try:
                loop.call_soon_threadsafe(self._deliver, loop)
            except RuntimeError:
                # The function was abandoned, and its loop has closed.
                self._finished.pop(loop, None)

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            finished = self._finished.pop(loop)
        for future, result in finished:
            if not future.done():
                future.set_result(result)


_pool = _Pool()


def in_thread(work: Callable[[], Result]) -> asyncio.Future[Result]:
    """Start `work`, which must not raise. If the future is cancelled, its result is dropped."""
    future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
    _pool.add((future, partial(contextvars.copy_context().run, work)))
    return future
