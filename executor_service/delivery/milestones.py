"""Waiting for a count to reach a value."""

import asyncio
from collections import deque


class Milestones:
    """Counts things that are added and later done, in order."""

    def __init__(self) -> None:
        self.added = 0
        self.done = 0
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()

    @property
    def waiters(self) -> int:
        return len(self._waiters)

    def advance(self, count: int) -> None:
        self.done += count
        while self._waiters and self._waiters[0][0] <= self.done:
            waiter = self._waiters.popleft()[1]
            if not waiter.done():
                waiter.set_result(None)

    def caught_up(self) -> asyncio.Future[None]:
        """Resolves when all that has been added by now is done."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append((self.added, waiter))
        self.advance(0)
        return waiter
