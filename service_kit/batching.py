"""Group commit: work that arrives together shares one transaction or one RPC."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from service_kit.background import stop_task
from service_kit.errors import Unavailable

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """A lone item waits for no other. Those that arrive while it is handled make the next batch.

    A batch is full once the sizes of its items add up to `largest`. An outage fails the whole
    batch. After any other error, which must have left no effect, the batch is split, so that only
    the items that cause it fail.
    """

    def __init__(
        self,
        handle: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        largest: int,
        size: Callable[[Item], int] = lambda _: 1,
    ) -> None:
        self._handle = handle
        self._largest = largest
        self._size = size
        self._waiting: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._working: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, answer))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return answer

    async def finish(self) -> None:
        """Wait until all that was submitted has been handled."""
        if self._working:
            await self._working

    async def stop(self) -> None:
        """Give up what is under way. Call once nobody waits for an answer."""
        if self._working:
            await stop_task(self._working)

    async def _work(self) -> None:
        while self._waiting:
            # Tasks that are ready to run get the chance to join.
            await asyncio.sleep(0)
            batch, size = [], 0
            while self._waiting and size < self._largest:
                batch.append(self._waiting.popleft())
                size += self._size(batch[-1][0])
            await self._answer(batch)

    async def _answer(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._handle([item for item, _ in batch])
            for (_, answer), result in zip(batch, results, strict=True):
                if not answer.done():
                    answer.set_result(result)
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, Unavailable):
                await self._answer(batch[: len(batch) // 2])
                await self._answer(batch[len(batch) // 2 :])
                return
            for _, answer in batch:
                if not answer.done():
                    answer.set_exception(error)
