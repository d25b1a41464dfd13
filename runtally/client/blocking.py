"""The client for programs without an event loop: AsyncClient, on a thread of its own."""

import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

from runtally.client.asynchronous import AsyncClient
from runtally.loop_thread import OnLoopThread, constructor
from runtally_api.executor.v1.executor_pb2 import WatchRunResponse

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def blocking(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.call(lambda client: method(client, *args, **kwargs))

    return blocking


class Client(OnLoopThread[AsyncClient]):
    """Use it with `with`, from any threads. Its arguments and methods are AsyncClient's."""

    __init__ = constructor(AsyncClient)
    start = _blocking(AsyncClient.start)
    resume = _blocking(AsyncClient.resume)
    fork = _blocking(AsyncClient.fork)
    decide = _blocking(AsyncClient.decide)
    signal = _blocking(AsyncClient.signal)
    wake = _blocking(AsyncClient.wake)
    cancel = _blocking(AsyncClient.cancel)
    wait = _blocking(AsyncClient.wait)
    get = _blocking(AsyncClient.get)
    usage = _blocking(AsyncClient.usage)
    spend = _blocking(AsyncClient.spend)
    output = _blocking(AsyncClient.output)
    diff = _blocking(AsyncClient.diff)
    actions = _blocking(AsyncClient.actions)
    list = _blocking(AsyncClient.list)

    def watch(self, run_id: str, *, after: tuple[int, int] = (0, 0)) -> Iterator[WatchRunResponse]:
        updates = self._inner.watch(run_id, after=after)
        # The loop closes a generator that is dropped half-way.
        while (update := self.call(lambda _: anext(updates, None))) is not None:
            yield update
