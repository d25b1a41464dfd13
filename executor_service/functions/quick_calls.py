"""Runs functions that were quick last time on one thread, one after another.

A thread for each would cost more than they do. The event loop waits a moment for the lot; if one
turns out slow, the loop goes on and the others get threads of their own, so none holds up another.
"""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from executor_service.functions.threads import deliver, on_idle_thread, start_in_thread

Result = TypeVar("Result")

QUICK_SECONDS = 0.0002
_PATIENCE_SECONDS = 0.002

_gathering: dict[asyncio.AbstractEventLoop, "_Batch"] = {}


def in_shared_thread(work: Callable[[], Result], alone: bool = False) -> asyncio.Future[Result]:
    """Like `in_thread`, for work that is expected to take less than QUICK_SECONDS.

    `alone` says that no other work could join it.
    """
    loop = asyncio.get_running_loop()
    batch = _gathering.get(loop) or _Batch(loop)
    future: asyncio.Future[Result] = loop.create_future()
    batch.waiting.append((future, partial(contextvars.copy_context().run, work)))
    if loop not in _gathering:
        if alone:
            batch.run()
        else:
            _gathering[loop] = batch
            loop.call_soon(batch.run)
    return future


class _Batch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiting: deque[tuple[asyncio.Future[Any], Callable[[], object]]] = deque()
        self._finished: deque[tuple[asyncio.Future[Any], object]] = deque()
        self._loop = loop
        self._busy = threading.Lock()
        self._loop_went_on = False

    def run(self) -> None:
        _gathering.pop(self._loop, None)
        self._busy.acquire()
        on_idle_thread(self._work_through)
        if not self._busy.acquire(timeout=_PATIENCE_SECONDS):
            self._loop_went_on = True
            for future, work in _taken_from(self.waiting):
                start_in_thread(future, work)
        self._deliver()

    def _work_through(self) -> Callable[[], object]:
        for future, work in _taken_from(self.waiting):
            self._finished.append((future, work()))
            if self._loop_went_on:
                return partial(self._loop.call_soon_threadsafe, self._deliver)
        return self._busy.release

    def _deliver(self) -> None:
        for future, result in _taken_from(self._finished):
            deliver(future, result)


def _taken_from(queue: deque[Result]) -> Iterator[Result]:
    """Safe while another thread takes from it too."""
    with suppress(IndexError):
        while queue:
            yield queue.popleft()
