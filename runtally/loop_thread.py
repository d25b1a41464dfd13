"""Lets a program without an event loop use an asynchronous context manager."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from service_kit.errors import FailedPrecondition
from service_kit.statuses import rpc_errors

P = ParamSpec("P")
T = TypeVar("T")
Inner = TypeVar("Inner", bound=AbstractAsyncContextManager[Any])


def constructor(make: Callable[P, object]) -> Callable[Concatenate[Any, P], None]:
    """An `__init__` for a subclass of OnLoopThread, with the arguments of what it wraps."""

    def __init__(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._inner = make(*args, **kwargs)

    return __init__


class OnLoopThread(Generic[Inner]):
    """Holds `_inner` open on a thread of its own, for the length of a `with` block."""

    _inner: Inner
    _loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=_run_until_stopped, args=[self._loop], daemon=True)
        self._thread.start()
        try:
            self.call(lambda inner: inner.__aenter__())
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            self.call(lambda inner: inner.__aexit__(*error))
        finally:
            self._stop()

    def call(self, work: Callable[[Inner], Awaitable[T]]) -> T:
        """Wait for anything, such as `lambda client: client.accounting.GetSpend(request)`."""
        if self._loop is None or not self._thread.is_alive():
            raise FailedPrecondition(
                f"the {type(self).__name__.lower()} is not open; use it in a `with` block"
            )

        async def translated() -> T:
            with rpc_errors():
                return await work(self._inner)

        future = asyncio.run_coroutine_threadsafe(translated(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _stop(self) -> None:
        if (loop := self._loop) and self._thread.is_alive():
            self._loop = None
            loop.call_soon_threadsafe(loop.stop)
            self._thread.join()


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
