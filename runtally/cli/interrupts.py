"""Ctrl-C, SIGTERM and a closed terminal, as an event that a command can wind down on."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from runtally.cli import exit_status

T = TypeVar("T")


@contextmanager
def interruptions() -> Iterator[asyncio.Event]:
    """The first signal sets the event. A second Ctrl-C ends the process at once."""
    loop = asyncio.get_running_loop()
    interrupted = asyncio.Event()
    signalled = False

    def count(number: int, _frame: object) -> None:
        nonlocal signalled
        if signalled and number == signal.SIGINT:
            os._exit(exit_status.INTERRUPTED)
        signalled = True

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        loop.add_signal_handler(number, interrupted.set)
        # The loop still hears of it, and this one runs even if a node blocks the loop.
        signal.signal(number, count)
    try:
        yield interrupted
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)


async def unless_interrupted(work: Awaitable[T], interrupted: asyncio.Event) -> T | None:
    """The work's result. If the event comes first, the work is cancelled."""
    working, waking = asyncio.ensure_future(work), asyncio.create_task(interrupted.wait())
    try:
        await asyncio.wait([working, waking], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        waking.cancel()
