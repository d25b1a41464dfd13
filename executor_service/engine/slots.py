"""Bounds how many runs work at once. A run that only waits for others holds no slot."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager


class Slots:
    """First come, first served."""

    def __init__(self, count: int) -> None:
        self.free = count
        self.freed = asyncio.Event()
        self._waiting: deque[SlotClaim] = deque()

    def request(self, claim: "SlotClaim") -> None:
        if self.free:
            self.free -= 1
            claim.grant()
        else:
            self._waiting.append(claim)

    def release(self) -> None:
        while self._waiting:
            if self._waiting.popleft().grant():
                return
        self.free += 1
        self.freed.set()


class SlotClaim:
    """One run's claim on a slot. It starts without one."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._held = asyncio.Event()
        self._requested = False
        self._left = False
        # How many of its nodes hold the slot, or wait for it.
        self._working = 0
        self._waiting_for_others = 0

    def request(self) -> None:
        if not (self._requested or self._held.is_set()):
            self._requested = True
            self._slots.request(self)

    def grant(self) -> bool:
        self._requested = False
        if self._left or (self._waiting_for_others and not self._working):
            return False
        self._held.set()
        return True

    async def __aenter__(self) -> None:
        self._working += 1
        if not self._held.is_set():
            self.request()
            try:
                await self._held.wait()
            except BaseException:
                await self.__aexit__()
                raise

    async def __aexit__(self, *_: object) -> None:
        self._working -= 1
        self._yield_if_idle()

    @contextmanager
    def waiting_for_others(self) -> Iterator[None]:
        self._waiting_for_others += 1
        self._yield_if_idle()
        try:
            yield
        finally:
            self._waiting_for_others -= 1

    def leave(self) -> None:
        self._left = True
        self._release()

    def _yield_if_idle(self) -> None:
        if self._waiting_for_others and not self._working:
            self._release()

    def _release(self) -> None:
        if self._held.is_set():
            self._held.clear()
            self._slots.release()
