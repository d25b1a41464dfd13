"""Tasks that run for as long as a service does."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from service_kit.logs import get_logger

log = get_logger(__name__)


@asynccontextmanager
async def in_background(loop: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Run `loop` until the block ends. After an error it is logged and started again."""
    task = asyncio.create_task(_supervise(loop))
    try:
        yield
    finally:
        await stop_task(task)


async def stop_task(task: asyncio.Task[None]) -> None:
    # gRPC can turn a cancel into an error, which a loop would then wait out.
    while not task.done():
        task.cancel()
        await asyncio.wait([task], timeout=0.1)


async def _supervise(loop: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await loop()
        except Exception:
            log.exception("background_task_failed")
            await asyncio.sleep(1)
