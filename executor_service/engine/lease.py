"""The lease by which an executor holds its runs."""

import asyncio
import math
from collections.abc import Callable

from executor_service.delivery.patience import Outage
from executor_service.graph.outcomes import Stopped, StopReason
from executor_service.store import leases
from service_kit.database import Database
from service_kit.errors import RuntallyError

_LAPSED = Stopped(StopReason.LEASE_LOST, "its executor could not renew its lease in time")


class Lease:
    def __init__(
        self,
        database: Database,
        holder: str,
        seconds: float,
        trusted_seconds: float | None,
        on_lapse: Callable[[Stopped], None],
        on_renewal: Callable[[float], None],
    ) -> None:
        """Nodes may run for `trusted_seconds` after each renewal, or for ever if that is None."""
        self.holder = holder
        self._database = database
        self._seconds = seconds
        self._trusted_seconds = trusted_seconds or math.inf
        self._on_lapse = on_lapse
        self._on_renewal = on_renewal
        self._loop = asyncio.get_running_loop()
        self._trusted_until = -math.inf
        # At most how far the database's clock was ahead of ours when last seen.
        self._clock_lead = math.inf
        # It may have jumped just before we began.
        self._clock_settled_at = self._loop.time() + seconds
        self._renewing = asyncio.Lock()
        self._taken = asyncio.Event()

    def check(self) -> None:
        """Let go of all runs if the lease has lapsed, which a freeze can hide from any timer."""
        if self._has_lapsed():
            self._on_lapse(_LAPSED)

    async def ensure(self) -> None:
        """Call before claiming a run."""
        if self._has_lapsed():
            async with self._renewing:
                if self._has_lapsed():
                    await self._renew()

    async def keep(self, outage: Outage) -> None:
        await self._taken.wait()
        while True:
            await asyncio.sleep(self._seconds / 5)
            await outage.retry_until_available(self._renew, RuntallyError)

    def others_may_have_lapsed(self, asked_at: float, database_time: float) -> bool:
        """False for one lease after our start, and after the database's clock has jumped.

        A jump, as when a laptop wakes, expires the leases of healthy executors too, and they need
        time to renew them.
        """
        now = self._loop.time()
        if database_time - now > self._clock_lead + self._seconds / 4:
            self._clock_settled_at = now + self._seconds
        self._clock_lead = database_time - asked_at
        return now >= self._clock_settled_at

    async def release(self) -> None:
        if self._taken.is_set():
            await self._database.write(leases.release, self.holder)

    def _has_lapsed(self) -> bool:
        return self._loop.time() >= self._trusted_until

    async def _renew(self) -> None:
        asked_at = self._loop.time()
        await self._database.write(leases.renew, self._database, self.holder, self._seconds)
        self.check()
        # By our own clock, and from before we asked, so that we give up before anyone takes over.
        self._trusted_until = max(self._trusted_until, asked_at + self._trusted_seconds)
        self._taken.set()
        self._on_renewal(self._trusted_until - self._loop.time())
        if self._trusted_until < math.inf:
            self._loop.call_at(self._trusted_until + 0.001, self.check)
