"""The lease by which an executor holds its runs."""

import asyncio

from executor_service.engine.plant import Plant
from executor_service.store import leases
from service_kit.database import Database
from service_kit.errors import RuntallyError


class Lease:
    def __init__(self, plant: Plant, database: Database) -> None:
        self._database = database
        self._plant = plant
        self._seconds = plant.settings.lease_seconds
        self._lapse: asyncio.TimerHandle | None = None
        self._renewing = asyncio.Lock()
        self._taken = asyncio.Event()

    async def ensure(self) -> None:
        """Call before claiming a run."""
        if self._plant.loop.time() >= self._plant.leased_until:
            async with self._renewing:
                if self._plant.loop.time() >= self._plant.leased_until:
                    await self._renew()

    async def keep(self) -> None:
        await self._taken.wait()
        while True:
            await asyncio.sleep(self._seconds / 5)
            await self._plant.storage.retry_until_available(self._renew, RuntallyError)

    async def release(self) -> None:
        if self._lapse:
            self._lapse.cancel()
        if self._taken.is_set():
            await self._database.write(leases.release, self._plant.holder)

    async def _renew(self) -> None:
        plant, asked_at = self._plant, self._plant.loop.time()
        await self._database.write(leases.renew, self._database, plant.holder, self._seconds)
        plant.check_lease()
        # By our own clock, and from before we asked, so that we give up before anyone takes over.
        plant.leased_until = max(plant.leased_until, asked_at + plant.settings.trusted_seconds)
        self._taken.set()
        plant.watchdog.beat()
        if self._lapse:
            self._lapse.cancel()
        self._lapse = plant.loop.call_at(plant.leased_until + 0.001, plant.check_lease)
