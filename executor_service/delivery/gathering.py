"""Short waits that let much work share one commit or request. Work that comes alone skips them."""

import asyncio
import math
import time
from collections.abc import Callable, Sized

# From this many on, waiting for more costs less than serving them apart.
CROWD = 6

_LULL_SECONDS = 0.002
# A turn of the event loop that takes less than this many times the quickest one did nothing.
_IDLE_TURNS = 4
_GAP_SECONDS = 0.001


class Lull:
    def __init__(self) -> None:
        self._quickest_turn = math.inf

    async def wait(self) -> None:
        """Let the event loop do all that it can do at once."""
        now = time.perf_counter()
        deadline = now + _LULL_SECONDS
        while now < deadline:
            before = now
            await asyncio.sleep(0)
            now = time.perf_counter()
            self._quickest_turn = min(self._quickest_turn, now - before)
            if now - before < self._quickest_turn * _IDLE_TURNS:
                return


async def gather(waiting: Sized, enough: Callable[[], bool], seconds: float) -> None:
    """Wait for as long as more keep arriving, until there are enough or the time is up."""
    deadline, seen = time.monotonic() + seconds, 0
    while seen < len(waiting) and not enough() and time.monotonic() < deadline:
        seen = len(waiting)
        await asyncio.sleep(_GAP_SECONDS)
