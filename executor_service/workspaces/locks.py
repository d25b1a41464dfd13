"""File locks, which the system releases when their holder dies."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from service_kit.home import private_dir, private_opener

_POLL_SECONDS = 0.05


def open_lock(path: Path) -> int:
    private_dir(path.parent)
    return private_opener(str(path), os.O_RDWR | os.O_CREAT)


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@asynccontextmanager
async def locked(path: Path, on_wait: Callable[[], object] = object) -> AsyncIterator[None]:
    """It is taken on a thread, since a server's volume may hang."""
    take = partial(asyncio.get_running_loop().run_in_executor, None, _take, path)
    try:
        while await asyncio.shield(taking := take()) is None:
            on_wait()
            await asyncio.sleep(_POLL_SECONDS)
        yield
    finally:
        # After a cancel, the thread may yet get the lock.
        taking.add_done_callback(_release)


def _take(path: Path) -> int | None:
    descriptor = open_lock(path)
    if try_lock(descriptor):
        return descriptor
    os.close(descriptor)
    return None


def _release(taken: asyncio.Future[int | None]) -> None:
    if not taken.exception() and (descriptor := taken.result()) is not None:
        os.close(descriptor)
