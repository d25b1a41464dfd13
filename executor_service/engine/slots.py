"""Bounds how many runs work at once. A run that only waits for others holds no slot."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Slots:
    """First come, first served."""

    def __init__(self, count: int, on_free: Callable[[], None]) -> None:
        self.free = count
        self._on_free = on_free
        self._waiting: deque[Seat] = deque()

    def request(self, seat: "Seat") -> None:
        if self.free:
            self.free -= 1
            seat.grant()
        else:
            self._waiting.append(seat)

    def release(self) -> None:
        while self._waiting:
            if self._waiting.popleft().grant():
                return
        self.free += 1
        self._on_free()


class Seat:
    """One run's claim on a slot. It starts without one."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._held = asyncio.Event()
        self._requested = False
        self._left = False
        # How many of its nodes hold the slot, or wait for it.
        self.working = 0
        self._waiting_for_others = 0

    def request(self) -> None:
        if not (self._requested or self._held.is_set()):
            self._requested = True
            self._slots.request(self)

    def grant(self) -> bool:
        self._requested = False
        if self._left or (self._waiting_for_others and not self.working):
            return False
        self._held.set()
        return True

    async def __aenter__(self) -> None:
        self.working += 1
        if not self._held.is_set():
            self.request()
            try:
                await self._held.wait()
            except BaseException:
                await self.__aexit__()
                raise

    async def __aexit__(self, *_: object) -> None:
        self.working -= 1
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
        if self._waiting_for_others and not self.working:
            self._release()

    def _release(self) -> None:
        if self._held.is_set():
            self._held.clear()
            self._slots.release()
