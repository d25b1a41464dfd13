"""Group commit: work that arrives together shares one transaction or one RPC."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from service_kit.background import stop_task
from service_kit.errors import Unavailable

Item = TypeVar("Item")
Result = TypeVar("Result")


# From this many callers on, waiting for more costs less than serving them apart.
MANY = 6
_GAP_SECONDS = 0.001
_GATHER_SECONDS = 0.02
# Callers that were answered together tend to ask again within this time.
_RETURN_SECONDS = 0.25


class Gathering:
    """Waits for more work while it keeps arriving, but only soon after a batch of many callers."""

    def __init__(self, gap_seconds: float) -> None:
        """It gives up once nothing has arrived for `gap_seconds`."""
        self._gap_seconds = gap_seconds
        self.usual_callers = 0
        self._until = -math.inf
        self._arrivals = 0
        self._enough: Callable[[], bool] | None = None
        self._is_enough = asyncio.Event()

    def note_batch(self, callers: int) -> None:
        if callers >= MANY:
            self.usual_callers = callers
            self._until = asyncio.get_running_loop().time() + _RETURN_SECONDS

    def note_arrival(self) -> None:
        self._arrivals += 1
        if self._enough and self._enough():
            self._is_enough.set()

    async def wait(self, enough: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        if loop.time() > self._until:
            return
        deadline, seen = loop.time() + _GATHER_SECONDS, -1
        self._enough = enough
        while seen < self._arrivals and not enough() and loop.time() < deadline:
            seen = self._arrivals
            self._is_enough.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._gap_seconds):
                    await self._is_enough.wait()
        self._enough = None


class Batcher(Generic[Item, Result]):
    """A lone item waits for no other. Those that arrive while it is handled make the next batch.

    While many callers are busy, a batch waits up to 20 ms so that they can share it. `callers` says
    how many there may be; the default is as many as last time.

    A batch is full once the sizes of its items add up to `largest`. An outage fails the whole
    batch. After any other error, which must have left no effect, the batch is split, so that only
    the items that cause it fail.
    """

    def __init__(
        self,
        handle: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        largest: int,
        size: Callable[[Item], int] = lambda _: 1,
        callers: Callable[[], int] | None = None,
    ) -> None:
        self._handle = handle
        self._largest = largest
        self._size = size
        self._gathering = Gathering(_GAP_SECONDS)
        self._callers = callers or (lambda: self._gathering.usual_callers)
        self._waiting: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._working: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, answer))
        self._gathering.note_arrival()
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
            await self._gathering.wait(self._has_all_callers)
            batch, size = [], 0
            while self._waiting and size < self._largest:
                batch.append(self._waiting.popleft())
                size += self._size(batch[-1][0])
            await self._answer(batch)
            self._gathering.note_batch(len(batch))
            if self._waiting:
                # Those that were just answered get the chance to join them.
                await asyncio.sleep(0)

    def _has_all_callers(self) -> bool:
        return len(self._waiting) >= min(self._callers(), self._largest)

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
