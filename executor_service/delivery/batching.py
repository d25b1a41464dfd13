"""Lets requests that arrive together share one transaction or one RPC."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from executor_service.delivery.gathering import CROWD, Lull, gather
from service_kit.errors import Unavailable

Item = TypeVar("Item")
Result = TypeVar("Result")

# Callers that were answered together tend to ask again within this time, one after another.
_RETURN_SECONDS = 0.02
_GATHER_SECONDS = 0.01


class Batcher(Generic[Item, Result]):
    """A lone item waits for no other. Those that arrive while it is handled make the next batch.

    An outage fails the whole batch. After any other error, which must have left no effect, the
    batch is split, so that only the items that cause it fail.
    """

    def __init__(
        self, handle: Callable[[list[Item]], Awaitable[Sequence[Result]]], largest: int
    ) -> None:
        self._handle = handle
        self._largest = largest
        self._lull = Lull()
        self._crowd, self._crowd_left_at = 0, -math.inf
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._working: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, answer))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        return answer

    async def stop(self) -> None:
        """Give up what is under way. Call once nobody waits for an answer."""
        if self._working:
            self._working.cancel()
            await asyncio.wait([self._working])

    async def _work(self) -> None:
        while self._waiting:
            await self._lull.wait()
            if time.monotonic() < self._crowd_left_at + _RETURN_SECONDS:
                await gather(self._waiting, self._crowd_is_back, _GATHER_SECONDS)
            batch = self._waiting[: self._largest]
            del self._waiting[: self._largest]
            await self._answer(batch)
            if len(batch) >= CROWD:
                self._crowd, self._crowd_left_at = len(batch), time.monotonic()

    def _crowd_is_back(self) -> bool:
        return len(self._waiting) >= self._crowd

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
