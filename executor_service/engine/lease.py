"""The lease by which an executor holds its runs."""

import asyncio
from functools import partial

from executor_service.engine.plant import Plant
from executor_service.graph.outcomes import Stopped, StopReason
from executor_service.store import leases
from service_kit.errors import RuntallyError

_LAPSED = Stopped(StopReason.LEASE_LOST, "its executor could not renew its lease in time")
# Calls are stopped this long before the lease runs out, which is how long a stop may take.
_MARGIN_SECONDS = 2.0


class Lease:
    def __init__(self, plant: Plant) -> None:
        self._plant = plant
        self._seconds = plant.settings.lease_seconds
        self._good_until = 0.0
        self._lapse: asyncio.TimerHandle | None = None
        self._renewing = asyncio.Lock()
        self._taken = asyncio.Event()

    async def ensure(self) -> None:
        """Call before claiming a run."""
        if self._plant.loop.time() >= self._good_until:
            async with self._renewing:
                if self._plant.loop.time() >= self._good_until:
                    await self._renew()

    async def keep(self) -> None:
        await self._taken.wait()
        while True:
            await asyncio.sleep(self._seconds / 5)
            await self._plant.storage.outlast(self._renew, RuntallyError)

    async def release(self) -> None:
        if self._lapse:
            self._lapse.cancel()
        if self._taken.is_set():
            await self._plant.database.write(leases.release, self._plant.holder)

    async def _renew(self) -> None:
        plant, asked_at = self._plant, self._plant.loop.time()
        await plant.database.write(leases.renew, plant.database, plant.holder, self._seconds)
        # By our own clock, and from before we asked, so that we give up before anyone takes over.
        good_until = asked_at + self._seconds - min(_MARGIN_SECONDS, self._seconds / 4)
        self._good_until = max(self._good_until, good_until)
        self._taken.set()
        plant.watchdog.beat()
        # Nobody takes a run from an embedded process that is alive, even if it was suspended.
        if not plant.settings.embedded:
            if self._lapse:
                self._lapse.cancel()
            self._lapse = plant.loop.call_at(self._good_until, partial(plant.let_go, _LAPSED))
