"""The client for programs without an event loop: AsyncClient, on a thread of its own."""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from runtally.client.asynchronous import AsyncClient
from runtally_api.executor.v1.executor_pb2 import WatchRunResponse
from service_kit.channels import rpc_errors
from service_kit.errors import FailedPrecondition

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def blocking(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.call(lambda client: method(client, *args, **kwargs))

    return blocking


def _constructor(make: Callable[P, AsyncClient]) -> Callable[Concatenate[Any, P], None]:
    def __init__(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._client = make(*args, **kwargs)

    return __init__


class Client:
    """Use it with `with`, from any threads. Its arguments and methods are AsyncClient's."""

    _client: AsyncClient
    _loop: asyncio.AbstractEventLoop | None = None

    __init__ = _constructor(AsyncClient)
    start = _blocking(AsyncClient.start)
    resume = _blocking(AsyncClient.resume)
    decide = _blocking(AsyncClient.decide)
    cancel = _blocking(AsyncClient.cancel)
    wait = _blocking(AsyncClient.wait)
    get = _blocking(AsyncClient.get)
    usage = _blocking(AsyncClient.usage)
    output = _blocking(AsyncClient.output)
    list = _blocking(AsyncClient.list)

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=_run_until_stopped, args=[self._loop], daemon=True)
        self._thread.start()
        try:
            self.call(AsyncClient.__aenter__)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.call(AsyncClient.__aexit__)
        finally:
            if loop := self._loop:
                self._loop = None
                loop.call_soon_threadsafe(loop.stop)
                self._thread.join()

    def watch(self, run_id: str, *, after: tuple[int, int] = (0, 0)) -> Iterator[WatchRunResponse]:
        updates = self._client.watch(run_id, after=after)
        # The loop closes a generator that is dropped half-way.
        while (update := self.call(lambda _: anext(updates, None))) is not None:
            yield update

    def call(self, work: Callable[[AsyncClient], Awaitable[T]]) -> T:
        """Wait for anything, such as `lambda client: client.accounting.GetSpend(request)`."""
        if self._loop is None:
            raise FailedPrecondition("the client is not open; use it in a `with` block")

        async def translated() -> T:
            with rpc_errors():
                return await work(self._client)

        future = asyncio.run_coroutine_threadsafe(translated(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
