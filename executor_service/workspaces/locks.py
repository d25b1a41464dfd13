"""File locks, which the system releases when their holder dies."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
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
    descriptor = open_lock(path)
    try:
        while not try_lock(descriptor):
            on_wait()
            await asyncio.sleep(_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)
