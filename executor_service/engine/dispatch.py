"""Gets runs going: at once if there is room, else through the queue that all replicas share."""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine
from typing import Any

from sqlalchemy import Connection

from executor_service.delivery.ledger import Snapshot
from executor_service.delivery.run_writer import Change, apply_changes
from executor_service.engine.children import run_child
from executor_service.engine.driver import drive
from executor_service.engine.invocation import Invocation
from executor_service.engine.lease import Lease
from executor_service.engine.plant import Plant
from executor_service.engine.slots import Seat
from executor_service.store import run as transitions
from executor_service.store import runs
from executor_service.store.files import Files
from executor_service.store.run import Run, Status
from service_kit import metrics
from service_kit.crash_points import crash_point
from service_kit.errors import ResourceExhausted, Unavailable
from service_kit.logs import get_logger

log = get_logger(__name__)

TAKEOVERS = metrics.Counter("runtally_takeovers_total", "Runs taken over from a lost executor.")

# Holders with this prefix live for one command, and servers leave their runs alone.
EMBEDDED = "embedded-"


class Dispatcher:
    def __init__(self, plant: Plant, lease: Lease) -> None:
        self._plant = plant
        self._lease = lease
        self._queueing = asyncio.Lock()
        # When last seen, runs were waiting, so a new one may not go ahead of them.
        self.backlog = False
        # Runs that the database may show as ours before they are active.
        self.claiming: Counter[str] = Counter()
        self.tasks: set[asyncio.Task[None]] = set()

    async def submit(
        self, old: Run | None, new: Run, files: Files | None, snapshot: Snapshot | None = None
    ) -> Run | None:
        """Claim or queue a run. None if it changed, or existed, in the meantime."""
        plant = self._plant
        if plant.settings.embedded and plant.draining:
            raise Unavailable("this process is shutting down")
        if plant.settings.embedded or not (self.backlog or plant.draining or not plant.slots.free):
            seat = Seat(plant.slots)
            seat.request()
            return await self.claim(old, new, files=files, snapshot=snapshot, seat=seat)
        async with self._queueing:
            waiting = await plant.database.read(runs.count_queued)
            if waiting >= plant.settings.max_queued:
                raise ResourceExhausted(
                    f"this executor is busy and {waiting} runs are queued, which is the limit; "
                    "try again later, or add executors"
                )
            stored = await plant.writer.write(
                Change(old, transitions.queued(new, time.time()), files)
            )
        self.backlog = True
        plant.slot_freed.set()
        return stored

    def claim(self, old: Run | None, new: Run, **how: Any) -> asyncio.Future[Run | None]:
        """Take a run and drive it, whether or not the caller stays for the answer.

        `how` goes to its Invocation.
        """
        claimed: asyncio.Future[Run | None] = self._plant.loop.create_future()
        self.claiming[new.id] += 1
        self._spawn(self._claim(old, new, claimed, how))
        return claimed

    async def claim_waiting(self) -> bool:
        """Fill free slots from the queue, and from lost executors. True if any run was taken."""
        plant = self._plant
        if plant.draining or not plant.slots.free:
            return False
        await self._lease.ensure()
        if not await plant.database.read(runs.claimable, plant.database, EMBEDDED, 1, lock=False):
            self.backlog = False
            return False
        self.backlog = True
        taken = await plant.database.write(self._take, plant.slots.free)
        crash_point("executor.takeover.after_commit")
        for old, run in taken:
            if old.status is Status.RUNNING:
                TAKEOVERS.inc()
                log.warning("run_taken_over", run=run.id, former_holder=old.holder)
            invocation = Invocation(plant, run, run_child)
            invocation.seat.request()
            plant.active[run.id] = invocation
            self._spawn(self._drive(invocation))
        return bool(taken)

    def _take(self, connection: Connection, limit: int) -> list[tuple[Run, Run]]:
        plant, changes = self._plant, []
        found = runs.claimable(connection, plant.database, EMBEDDED, limit, lock=True)
        for run in found:
            going_on = transitions.taken_over(run) if run.status is Status.RUNNING else run
            changes.append(Change(run, transitions.claimed(going_on, plant.holder, time.time())))
        results = apply_changes(connection, changes)
        crash_point("executor.takeover.before_commit")
        return [(old, run) for old, run in zip(found, results, strict=True) if run]

    async def _claim(
        self, old: Run | None, new: Run, claimed: asyncio.Future[Run | None], how: dict[str, Any]
    ) -> None:
        plant, stored = self._plant, None
        try:
            await self._lease.ensure()
            held = transitions.claimed(new, plant.holder, time.time())
            crash_point("executor.claim.before_commit")
            stored = await plant.writer.write(Change(old, held, how.get("files")))
            crash_point("executor.claim.after_commit")
            if not claimed.done():
                claimed.set_result(stored)
        except Exception as error:
            if not claimed.done():
                claimed.set_exception(error)
        finally:
            self.claiming[new.id] -= 1
            if not self.claiming[new.id]:
                del self.claiming[new.id]
        if stored:
            await self._drive(Invocation(plant, stored, run_child, **how))
        elif seat := how.get("seat"):
            seat.leave()

    async def _drive(self, invocation: Invocation) -> None:
        ended = await drive(invocation)
        # It paused before it noticed that it was to be cancelled.
        if ended and ended.cancel_requested and ended.status is Status.PAUSED:
            await self.claim(ended, transitions.cancelling(ended))

    def _spawn(self, work: Coroutine[object, None, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("run_abandoned", exc_info=error)
