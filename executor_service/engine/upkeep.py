"""What an executor does by the clock: notices cancels and lost runs, and takes over others'."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from executor_service.engine.dispatch import Dispatcher
from executor_service.engine.plant import Plant
from executor_service.engine.presence import Presence
from executor_service.graph.outcomes import Stopped, StopReason
from executor_service.store import leases, runs
from executor_service.store import run as transitions
from executor_service.store.run import Run
from service_kit.errors import RuntallyError

_OWN_RUNS_SECONDS = 0.25
_QUEUE_SECONDS = 0.5
_LEFTOVERS_SECONDS = 5.0
_DEAD_PROCESSES_SECONDS = 1.0


class Upkeep:
    def __init__(self, plant: Plant, dispatcher: Dispatcher, presence: Presence | None) -> None:
        self._plant = plant
        self._dispatcher = dispatcher
        self._presence = presence

    def loops(self) -> list[Callable[[], Awaitable[None]]]:
        if self._presence:
            return [
                lambda: self._every(_OWN_RUNS_SECONDS, self._check_own_runs),
                lambda: self._every(_DEAD_PROCESSES_SECONDS, self._recover_from_dead_processes),
                self._give_up_when_stuck,
            ]
        return [
            lambda: self._every(_OWN_RUNS_SECONDS, self._check_own_runs),
            lambda: self._every(_LEFTOVERS_SECONDS, self._ship_leftovers),
            self._serve_queue,
        ]

    async def catch_up(self) -> None:
        """An embedded command first makes the books show what other processes have left."""
        if self._presence:
            # On a full disk, what is stored can still be read.
            with suppress(TimeoutError, RuntallyError):
                async with asyncio.timeout(self._plant.settings.lease_seconds / 2):
                    await self._plant.shipper.ship_stored()
                    await self._recover_from_dead_processes()

    async def _recover_from_dead_processes(self) -> None:
        """Record how their runs stand, and pause them. No node runs."""
        plant, presence = self._plant, self._presence
        if presence is None or plant.draining or not presence.dead():
            return
        async with presence.recovering():
            for holder in presence.dead():
                await presence.wait_for_nodes(holder)
                await plant.shipper.ship_stored()
                for run in await plant.database.read(runs.held_by, holder):
                    if run.parent_id is None and await self._take_over(run, settle_only=True):
                        await self._finish(run)
                await plant.database.write(leases.release, holder)
                presence.forget(holder)

    async def _every(self, seconds: float, chore: Callable[[], Awaitable[object]]) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self._plant.storage.retry_until_available(chore, RuntallyError)

    async def _serve_queue(self) -> None:
        plant, dispatcher = self._plant, self._dispatcher
        while True:
            with suppress(RuntallyError):  # The next step waits for the database.
                await self._take_back_dropped_runs()
            with suppress(TimeoutError):
                next_look = plant.loop.time() + _QUEUE_SECONDS
                while plant.loop.time() < next_look:
                    plant.slot_freed.clear()
                    if not await plant.storage.retry_until_available(
                        dispatcher.claim_waiting, RuntallyError
                    ):
                        async with asyncio.timeout_at(next_look):
                            await self._room_for_backlog()

    async def _room_for_backlog(self) -> None:
        while await self._plant.slot_freed.wait() and not self._dispatcher.backlog:
            self._plant.slot_freed.clear()

    async def _check_own_runs(self) -> None:
        plant = self._plant
        before = dict(plant.active)
        if not before:
            return
        held = await plant.database.read(runs.holdings, plant.holder)
        for run_id, invocation in before.items():
            number, cancel_requested = held.get(run_id, (0, False))
            if number != invocation.number and not (invocation.ending or invocation.done.done()):
                invocation.yield_to_new_holder()
            elif cancel_requested:
                invocation.cancel()

    async def _take_back_dropped_runs(self) -> None:
        """Runs that are ours in name only: we let go of them, and nobody has taken them."""
        plant, dispatcher = self._plant, self._dispatcher
        if plant.draining or plant.storage.reason:
            return
        busy = {*plant.active, *dispatcher.claiming}
        for run in await plant.database.read(runs.held_by, plant.holder):
            in_hand = run.id in busy or run.id in plant.active or run.id in dispatcher.claiming
            if run.parent_id is None and not in_hand:
                await self._take_over(run)

    async def _ship_leftovers(self) -> None:
        plant = self._plant
        if not plant.accounting.reason:
            await plant.shipper.ship_stored(min_age_seconds=_LEFTOVERS_SECONDS)
        await plant.database.write(leases.forget_expired, plant.database)

    async def _give_up_when_stuck(self) -> None:
        """A command must end even if its disk stays full. The next one recovers its runs."""
        plant = self._plant
        while True:
            await asyncio.sleep(_DEAD_PROCESSES_SECONDS)
            for outage in (plant.storage, plant.accounting):
                if outage.seconds > plant.settings.lease_seconds / 2:
                    plant.given_up.update(dict.fromkeys(plant.active, outage.reason))
                    plant.let_go(Stopped(StopReason.LEASE_LOST, outage.reason))

    def _take_over(self, run: Run, settle_only: bool = False) -> Awaitable[Run | None]:
        return self._dispatcher.claim(run, transitions.taken_over(run), settle_only=settle_only)

    async def _finish(self, run: Run) -> None:
        if invocation := self._plant.active.get(run.id):
            await asyncio.shield(invocation.done)
