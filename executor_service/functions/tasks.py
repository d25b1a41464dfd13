"""Keeps `sys.exit` in a task that a function started from ending the executor.

asyncio lets SystemExit out of a task and through the event loop, past whoever awaits the task.
"""

import asyncio
from collections.abc import Awaitable, Coroutine
from contextvars import ContextVar
from typing import Any

_in_function = ContextVar("in_function", default=False)


async def containing_exits(call: Awaitable[object]) -> object:
    asyncio.get_running_loop().set_task_factory(_create_task)
    _in_function.set(True)
    try:
        return await call
    finally:
        _in_function.set(False)


def _create_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    if not _in_function.get():
        return asyncio.Task(work, loop=loop, **options)
    task = asyncio.Task(_without_exit(work), loop=loop, **options)
    # Cancelled before its first step, the task would leave `work` never awaited.
    task.add_done_callback(lambda _: work.close())
    return task


async def _without_exit(work: Coroutine[Any, Any, object]) -> object:
    try:
        return await work
    except SystemExit as error:
        raise RuntimeError(f"a task called sys.exit({error.code!r})") from error
