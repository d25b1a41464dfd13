"""Listing and ending the processes of an attempt, without blocking the event loop."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    import psutil

    from executor_service.processes.ending import TreeEnding


async def list_processes(mark: Mapping[str, str]) -> list[psutil.Process]:
    """The tree as it is now. Give it to `end_processes` if a parent is to be stopped first."""

    def find() -> list[psutil.Process]:
        from executor_service.processes.table import read_table

        return _ending_of(mark, ()).find(read_table())

    return await asyncio.to_thread(find)


async def end_processes(mark: Mapping[str, str], also: Iterable[int | psutil.Process] = ()) -> None:
    """End the marked processes and those in `also`, with their descendants and sessions.

    The work goes on if the caller is cancelled.
    """
    await asyncio.wrap_future(_ENDING_THREAD.submit(partial(_ending_of, mark, tuple(also))))


def _ending_of(mark: Mapping[str, str], also: Iterable[int | psutil.Process]) -> TreeEnding:
    import psutil

    from executor_service.processes.ending import TreeEnding

    known = []
    for each in also:
        with suppress(psutil.NoSuchProcess):
            known.append(psutil.Process(each) if isinstance(each, int) else each)
    return TreeEnding(mark.items(), os.getsid(0), known)


class _EndingThread:
    """One thread serves every waiting ending from the same reading of the process table."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._submitted: dict[Future[None], Callable[[], TreeEnding]] = {}
        self._running = False

    def submit(self, make_ending: Callable[[], TreeEnding]) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        with self._lock:
            self._submitted[done] = make_ending
            if not self._running:
                threading.Thread(target=self._serve, name="runtally-ending", daemon=False).start()
                self._running = True
        return done

    def _serve(self) -> None:
        from executor_service.processes.ending import POLL_SECONDS
        from executor_service.processes.table import read_table

        endings: dict[Future[None], TreeEnding] = {}
        while True:
            with self._lock:
                submitted, self._submitted = self._submitted, {}
                if not endings and not submitted:
                    self._running = False
                    return
            try:
                endings.update({done: make_ending() for done, make_ending in submitted.items()})
                table = read_table()
                for done in [done for done, ending in endings.items() if ending.advance(table)]:
                    del endings[done]
                    done.set_result(None)
            except Exception as error:
                for done in {*endings, *submitted}:
                    done.set_exception(error)
                endings.clear()
            time.sleep(POLL_SECONDS)


_ENDING_THREAD = _EndingThread()
