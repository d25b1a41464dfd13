"""Gets runs going: at once if there is room, else through the queue that all replicas share."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress

from msgspec.structs import replace

from executor_service.delivery.assembly import Delivery
from executor_service.delivery.run_writer import Change
from executor_service.engine.driver import Driver
from executor_service.engine.invocation import HeldRuns, Invocation
from executor_service.engine.lease import Lease
from executor_service.engine.slots import SlotClaim
from executor_service.graph.outcomes import Paused
from executor_service.lifecycle.happenings import CancelAsked, Claimed, Effect, Happening
from executor_service.lifecycle.run import Run, Status
from executor_service.lifecycle.table import advance
from executor_service.store import runs
from executor_service.store.actions import Action
from executor_service.store.files import Files
from service_kit.batching import Batcher
from service_kit.crash_points import crash_point
from service_kit.database import Database
from service_kit.errors import ResourceExhausted, Unavailable
from service_kit.logs import get_logger

log = get_logger(__name__)


class Dispatcher:
    def __init__(
        self,
        database: Database,
        delivery: Delivery,
        driver: Driver,
        held: HeldRuns,
        lease: Lease,
        max_queued: int | None,
    ) -> None:
        """With no `max_queued` there is no queue: every run is claimed, and waits for a slot."""
        self._database = database
        self._delivery = delivery
        self._driver = driver
        self._held = held
        self._lease = lease
        self._max_queued = max_queued
        self._queueing = Batcher(self._enqueue, 500)
        # Runs that the database may show as ours before they are held.
        self._claiming: Counter[str] = Counter()
        # When last seen, runs were waiting, so a new one may not go ahead of them.
        self.backlog = False
        self.tasks: set[asyncio.Task[None]] = set()

    def has_in_hand(self, run_id: str) -> bool:
        return run_id in self._held.by_id or run_id in self._claiming

    async def apply(
        self,
        run: Run,
        *happenings: Happening,
        files: Files | None = None,
        action: Action | None = None,
    ) -> Run | None:
        """Take a stored run through the lifecycle. None if it has changed in the meantime."""
        new = run
        for happening in happenings:
            new, effects = advance(new, happening, time.time())
        change = Change(run, new, files, action)
        if Effect.STOP_NODES in effects:
            stored = await self._delivery.writer.write(change)
            if stored and (invocation := self._held.by_id.get(run.id)):
                invocation.cancel()
            return stored
        if Effect.DISPATCH_AT_ONCE not in effects:
            return await self.dispatch(change)
        try:
            number = await self._delivery.ledger.next_invocation(run)
        except Unavailable:
            if self._max_queued is None or run.parent_id:
                raise
            return await self._delivery.writer.write(change)
        return await self.claim(change, number, takes_slot=False)

    async def dispatch(self, change: Change) -> Run | None:
        """Claim or queue a pending run. None if it changed, or existed, in the meantime."""
        held, old = self._held, change.old
        if self._max_queued is None and held.draining:
            raise Unavailable("this process is shutting down")
        if self._max_queued is None or not (self.backlog or held.draining or not held.slots.free):
            number = await self._delivery.ledger.next_invocation(old) if old else 1
            return await self.claim(change, number)
        return (await self._queueing.submit(change)).result()

    async def _enqueue(self, changes: list[Change]) -> list[asyncio.Future[Run | None]]:
        """If there is no room for all, the batch is split until those that fit are queued."""
        for team, joining in Counter(change.new.team for change in changes).items():
            waiting = await self._database.read(runs.count_queued, team)
            if waiting + joining > (self._max_queued or 0):
                whose = f" of team {team}" if team else ""
                raise ResourceExhausted(
                    f"this executor is busy and {waiting} runs{whose} are queued, which is the "
                    "limit; try again later, or add executors"
                )
        writes = [self._delivery.writer.write(change) for change in changes]
        await asyncio.wait(writes)
        self.backlog = True
        self._held.slots.freed.set()
        return writes

    def claim(
        self, change: Change, number: int, *, takes_slot: bool = True, hold: Paused | None = None
    ) -> Awaitable[Run | None]:
        """Take a pending run and drive it, whether or not the caller stays for the answer."""
        claimed: asyncio.Future[Run | None] = asyncio.get_running_loop().create_future()
        slot = SlotClaim(self._held.slots)
        if takes_slot:
            slot.request()
        self._claiming[change.new.id] += 1
        task = asyncio.create_task(self._claim_and_drive(change, number, slot, hold, claimed))
        self.tasks.add(task)
        task.add_done_callback(self._finished)
        return claimed

    async def _claim_and_drive(
        self,
        change: Change,
        number: int,
        slot: SlotClaim,
        hold: Paused | None,
        claimed: asyncio.Future[Run | None],
    ) -> None:
        run_id, stored = change.new.id, None
        try:
            await self._lease.ensure()
            new, _ = advance(change.new, Claimed(self._lease.holder, number), time.time())
            crash_point("executor.claim.before_commit")
            stored = await self._delivery.writer.write(replace(change, new=new))
            crash_point("executor.claim.after_commit")
            if not claimed.done():
                claimed.set_result(stored)
        except Exception as error:
            if not claimed.done():
                claimed.set_exception(error)
        finally:
            self._claiming[run_id] -= 1
            if not self._claiming[run_id]:
                del self._claiming[run_id]
        if stored is None:
            slot.leave()
            return
        invocation = Invocation(stored, self._held, slot)
        if hold:
            invocation.hold_nodes(hold)
        ended, _ = await self._driver.drive(invocation)
        if ended and ended.cancel_requested and ended.status is Status.PAUSED:
            # It paused before it noticed that it was to be cancelled.
            with suppress(Unavailable):
                await self.apply(ended, CancelAsked())

    def _finished(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("run_abandoned", exc_info=error)
