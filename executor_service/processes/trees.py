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

    from executor_service.processes.sweep import Sweep


async def list_processes(mark: Mapping[str, str]) -> list[psutil.Process]:
    """The tree as it is now. Give it to `end_processes` if a parent is to be stopped first."""

    def find() -> list[psutil.Process]:
        from executor_service.processes.table import read_table

        return _sweep_of(mark, ()).find(read_table())

    return await asyncio.to_thread(find)


async def end_processes(mark: Mapping[str, str], also: Iterable[int | psutil.Process] = ()) -> None:
    """End the marked processes and those in `also`, with their descendants and sessions.

    The work goes on if the caller is cancelled.
    """
    await asyncio.wrap_future(_SWEEPER.submit(partial(_sweep_of, mark, tuple(also))))


def _sweep_of(mark: Mapping[str, str], also: Iterable[int | psutil.Process]) -> Sweep:
    import psutil

    from executor_service.processes.sweep import Sweep

    known = []
    for each in also:
        with suppress(psutil.NoSuchProcess):
            known.append(psutil.Process(each) if isinstance(each, int) else each)
    return Sweep(mark.items(), os.getsid(0), known)


class _Sweeper:
    """One thread serves every waiting sweep from the same reading of the process table."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._submitted: dict[Future[None], Callable[[], Sweep]] = {}
        self._running = False

    def submit(self, make_sweep: Callable[[], Sweep]) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        with self._lock:
            self._submitted[done] = make_sweep
            if not self._running:
                threading.Thread(target=self._serve, name="runtally-sweeper", daemon=False).start()
                self._running = True
        return done

    def _serve(self) -> None:
        from executor_service.processes.sweep import POLL_SECONDS
        from executor_service.processes.table import read_table

        sweeps: dict[Future[None], Sweep] = {}
        while True:
            with self._lock:
                submitted, self._submitted = self._submitted, {}
                if not sweeps and not submitted:
                    self._running = False
                    return
            try:
                sweeps.update({done: make_sweep() for done, make_sweep in submitted.items()})
                table = read_table()
                for done in [done for done, sweep in sweeps.items() if sweep.advance(table)]:
                    del sweeps[done]
                    done.set_result(None)
            except Exception as error:
                for done in {*sweeps, *submitted}:
                    done.set_exception(error)
                sweeps.clear()
            time.sleep(POLL_SECONDS)


_SWEEPER = _Sweeper()
