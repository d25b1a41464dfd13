"""Reusable daemon threads for code that blocks.

The standard pool would make a function wait for a free thread, and would keep the process from
exiting while a stopped function runs on.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

Result = TypeVar("Result")
# It does its work, and returns what wakes its caller.
_Job = Callable[[], Callable[[], object]]
_Inbox = SimpleQueue[_Job]

_IDLE_SECONDS = 30.0
# Popped from the end, so that one warm thread serves a chain and the rest can retire.
_idle: list[_Inbox] = []


def in_thread(work: Callable[[], Result]) -> asyncio.Future[Result]:
    """Start `work`, which must not raise. If the future is cancelled, its result is dropped."""
    future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
    context = contextvars.copy_context()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="runtally-call", daemon=True).start()
    wake = future.get_loop().call_soon_threadsafe
    inbox.put(lambda: partial(wake, _deliver, future, context.run(work)))
    return future


def _deliver(future: asyncio.Future[Result], result: Result) -> None:
    if not future.done():
        future.set_result(result)


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            wake_caller = inbox.get(timeout=_IDLE_SECONDS)()
        except Empty:
            # If it is no longer listed, someone has just taken it and a job is on its way.
            with suppress(ValueError):
                _idle.remove(inbox)
                return
            continue
        # Listed before the caller wakes, so that its next job finds this thread.
        _idle.append(inbox)
        # The loop of a function that was abandoned may have closed.
        with suppress(RuntimeError):
            wake_caller()
        del wake_caller
