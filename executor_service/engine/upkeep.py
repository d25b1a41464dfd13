"""What an executor does by the clock: notices cancels and lost runs, and takes over others'."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from executor_service.delivery.assembly import Delivery
from executor_service.delivery.run_writer import Change
from executor_service.engine.dispatch import Dispatcher
from executor_service.engine.invocation import INTERRUPTED, HeldRuns
from executor_service.engine.lease import Lease
from executor_service.graph.outcomes import Paused, Stopped, StopReason
from executor_service.launchers.presence import EMBEDDED, Presence
from executor_service.lifecycle.happenings import HolderLost, Woken
from executor_service.lifecycle.run import Run, Status
from executor_service.lifecycle.table import advance
from executor_service.store import idling, leases, runs
from service_kit import metrics
from service_kit.crash_points import crash_point
from service_kit.database import Database
from service_kit.errors import RuntallyError
from service_kit.logs import get_logger

log = get_logger(__name__)

TAKEOVERS = metrics.Counter("runtally_takeovers_total", "Runs taken over from a lost executor.")

_OWN_RUNS_SECONDS = 0.25
_QUEUE_SECONDS = 0.5
_LEFTOVERS_SECONDS = 5.0
_DEAD_PROCESSES_SECONDS = 1.0


class Upkeep:
    """Each public method is one chore. A server and an embedded command do different ones."""

    def __init__(
        self,
        database: Database,
        delivery: Delivery,
        dispatcher: Dispatcher,
        held: HeldRuns,
        lease: Lease,
    ) -> None:
        self._database = database
        self._delivery = delivery
        self._dispatcher = dispatcher
        self._held = held
        self._lease = lease
        # By team, a number that grows with each run that is taken from the queue.
        self._last_turns: dict[str, int] = {}

    async def watch_own_runs(self) -> None:
        await self._every(_OWN_RUNS_SECONDS, self._check_own_runs)

    async def ship_leftovers(self) -> None:
        """Those of executors that are gone."""

        async def ship() -> None:
            if not self._delivery.accounting.reason:
                await self._delivery.shipper.ship_stored(min_age_seconds=_LEFTOVERS_SECONDS)
            await self._database.write(leases.forget_expired, self._database)

        await self._every(_LEFTOVERS_SECONDS, ship)

    async def serve_queue(self) -> None:
        freed, dispatcher = self._held.slots.freed, self._dispatcher
        while True:
            freed.clear()
            find = self._delivery.storage.retry_until_available(self._waiting_runs, RuntallyError)
            if not await self._take(await find):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_QUEUE_SECONDS):
                        while await freed.wait() and not dispatcher.backlog:
                            freed.clear()

    async def watch_other_commands(self, presence: Presence) -> None:
        await self._every(_DEAD_PROCESSES_SECONDS, lambda: self.recover_dead_commands(presence))

    async def recover_dead_commands(self, presence: Presence) -> None:
        """Record how their runs stand, and pause them. No node runs."""
        if self._held.draining or not await self._dead_commands(presence):
            return
        async with presence.recovering():
            for holder in await self._dead_commands(presence):
                await presence.wait_for_nodes(holder)
                await self._delivery.shipper.ship_stored()
                for run in await self._database.read(runs.held_by, holder):
                    number = await self._delivery.ledger.next_invocation(run)
                    await self._claim(run, number, INTERRUPTED)
                    if invocation := self._held.by_id.get(run.id):
                        await asyncio.shield(invocation.done)
                await self._database.write(leases.release, holder)
                presence.forget(holder)

    async def give_up_when_stuck(self, seconds: float) -> None:
        """A command must end even if its disk stays full. The next one recovers its runs."""
        held, delivery, stuck_for = self._held, self._delivery, 0.0
        while True:
            await asyncio.sleep(_DEAD_PROCESSES_SECONDS)
            outage = max(delivery.storage, delivery.accounting, key=lambda each: each.seconds)
            # Counted in looks too, so that the time for which a command is suspended is left out.
            stuck_for = min(stuck_for + _DEAD_PROCESSES_SECONDS, outage.seconds)
            if stuck_for > seconds:
                held.given_up.update(dict.fromkeys(held.by_id, outage.reason))
                held.let_go(Stopped(StopReason.LEASE_LOST, outage.reason))

    async def _every(self, seconds: float, chore: Callable[[], Awaitable[object]]) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self._delivery.storage.retry_until_available(chore, RuntallyError)

    async def _dead_commands(self, presence: Presence) -> list[str]:
        """Those that left their files here, and those known only from a run that names them."""
        dead, database = presence.dead(), self._database
        for holder in await database.read(runs.holders, EMBEDDED):
            is_known = holder in dead or presence.is_alive(holder)
            if not (is_known or await database.read(leases.is_live, database, holder)):
                dead.append(holder)
        return dead

    async def _check_own_runs(self) -> None:
        if before := dict(self._held.by_id):
            stored = await self._database.read(runs.holdings, list(before))
            for run_id, invocation in before.items():
                row = stored.get(run_id)
                if row is None or row.invocation != invocation.number:
                    invocation.yield_to_new_holder()
                elif row.cancel_requested:
                    invocation.cancel()
                else:
                    invocation.signalled_at = row.signalled_at

    async def _waiting_runs(self) -> list[Run]:
        """As many runs as there is room for, queued, from lost executors, or due."""
        held, holder, dispatcher = self._held, self._lease.holder, self._dispatcher
        if held.draining or not held.slots.free:
            return []
        await self._lease.ensure()
        database, room = self._database, held.slots.free
        asked_at = asyncio.get_running_loop().time()
        if not held.by_id:
            may_have_work, now = await database.read(idling.may_have_work, database, time.time())
            if not may_have_work:
                self._lease.others_may_have_lapsed(asked_at, now)  # It keeps track of the clock.
                dispatcher.backlog = False
                return []
        # One of our own runs may end between the read and its answer.
        turns, in_hand = self._last_turns, set(held.by_id)
        found, now = await database.read(runs.claimable, database, holder, EMBEDDED, room, turns)
        if not self._lease.others_may_have_lapsed(asked_at, now):
            found = [run for run in found if run.holder in (None, holder)]
        found += await database.read(runs.due, time.time(), room)
        found = [r for r in found if not (r.id in in_hand or dispatcher.has_in_hand(r.id))][:room]
        for run in found:
            turns[run.team] = max(turns.values(), default=0) + 1
        # With room to spare, the queue is now empty.
        dispatcher.backlog = len(found) == room
        return found

    async def _take(self, found: list[Run]) -> bool:
        ledger = self._delivery.ledger
        numbers = await self._delivery.accounting.retry_until_available(
            lambda: asyncio.gather(*map(ledger.next_invocation, found)), RuntallyError
        )
        if not found or self._held.draining:
            return False
        crash_point("executor.takeover.before_commit")
        claims = await asyncio.gather(*map(self._claim, found, numbers), return_exceptions=True)
        crash_point("executor.takeover.after_commit")
        for old, claimed in zip(found, claims, strict=True):
            if isinstance(claimed, Run) and old.status is Status.RUNNING:
                TAKEOVERS.inc()
                log.warning("run_taken_over", run=old.id, former_holder=old.holder)
        return not all(isinstance(claimed, BaseException) for claimed in claims)

    def _claim(self, run: Run, number: int, hold: Paused | None = None) -> Awaitable[Run | None]:
        pending = run
        if run.status is not Status.PENDING:
            happening = HolderLost() if run.status is Status.RUNNING else Woken()
            pending, _ = advance(run, happening, time.time())
        return self._dispatcher.claim(Change(run, pending), number, takes_slot=not hold, hold=hold)
