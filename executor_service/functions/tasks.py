"""Keeps `sys.exit` in a task that a function started from ending the executor.

asyncio lets SystemExit out of a task and through the event loop, past whoever awaits the task.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any

_in_function = ContextVar("in_function", default=False)


async def containing_exits(call: Awaitable[object]) -> object:
    loop = asyncio.get_running_loop()
    if not isinstance(factory := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(factory or _plain_task))
    _in_function.set(True)
    try:
        return await call
    finally:
        _in_function.set(False)


class _TaskFactory:
    """Goes through the loop's former factory, since the loop may be that of another program."""

    def __init__(self, former: Callable[..., Any]) -> None:
        self._former = former

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, /, **options: Any) -> Any:
        if not _in_function.get():
            return self._former(loop, work, **options)
        task = self._former(loop, _without_exit(work), **options)
        # Cancelled before its first step, the task would leave `work` never awaited.
        task.add_done_callback(lambda _: work.close())
        return task


def _plain_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    return asyncio.Task(work, loop=loop, **options)


async def _without_exit(work: Coroutine[Any, Any, object]) -> object:
    try:
        return await work
    except SystemExit as error:
        raise RuntimeError(f"a task called sys.exit({error.code!r})") from error
