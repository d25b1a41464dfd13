"""Follows a run from any replica, through the events that accounting has stored."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from executor_service.delivery.assembly import Delivery
from executor_service.delivery.ledger import expected_of_tree
from executor_service.engine.invocation import HeldRuns
from executor_service.launchers.interface import Launcher
from executor_service.lifecycle.run import UNDER_WAY, Run
from executor_service.rpc.control import RunControl
from executor_service.rpc.messages import run_message
from runtally_api.accounting.v1.accounting_pb2 import GetRunUsageResponse
from runtally_api.executor.v1.executor_pb2 import WatchRunResponse
from service_kit.database import Database
from service_kit.errors import NotFound, RuntallyError, Unavailable

T = TypeVar("T")

_TICK_SECONDS = 0.2


class Watching:
    """Watchers look on the same ticks, and those that ask the same thing share one answer."""

    def __init__(
        self,
        control: RunControl,
        database: Database,
        delivery: Delivery,
        held: HeldRuns,
        launcher: Launcher,
    ) -> None:
        self._control = control
        self._database = database
        self._delivery = delivery
        self._held = held
        self._launcher = launcher
        self._asking: dict[Hashable, asyncio.Future[Any]] = {}

    async def watch(self, run: Run, after: tuple[int, int]) -> AsyncIterator[WatchRunResponse]:
        yield WatchRunResponse(run=run_message(run))
        shown, last = (run.status, run.invocation), WatchRunResponse()
        while run.status in UNDER_WAY:
            tick = _TICK_SECONDS - time.time() % _TICK_SECONDS
            run = await self._control.next_look(run, tick)
            if run.status not in UNDER_WAY:
                break
            news = WatchRunResponse(waiting_for=self._waiting_for(run))
            if (run.status, run.invocation) != shown:
                shown = (run.status, run.invocation)
                news.run.CopyFrom(run_message(run))
            try:
                async for page, after in self._pages(run, after):  # noqa: B007, B020
                    yield page
                usage = await self._shared(run.id, partial(self._live_usage, run))
                news.usage.CopyFrom(usage.usage)
            except NotFound:
                pass  # It is queued, and has no events yet.
            except RuntallyError as error:
                news.waiting_for = f"the accounting service: {error}"
            if news != last:
                yield (last := news)
        with suppress(NotFound, Unavailable):
            async for page, _ in self._pages(run, after):
                yield page
        ended = run_message(run)
        yield WatchRunResponse(run=ended, usage=ended.metadata.usage)

    async def _pages(
        self, run: Run, after: tuple[int, int]
    ) -> AsyncIterator[tuple[WatchRunResponse, tuple[int, int]]]:
        while True:
            ask = partial(self._delivery.ledger.events_after, run.id, after)
            # An ended run must not take the answer to a question asked while it was running.
            page = await self._shared((run.id, run.status, after), ask)
            if events := [stored.event for stored in page.events]:
                after = (events[-1].invocation, events[-1].sequence)
                yield WatchRunResponse(events=events, waiting_for=self._waiting_for(run)), after
            if not page.next_page_token:
                return

    async def _live_usage(self, run: Run) -> GetRunUsageResponse:
        expected = await self._database.read(expected_of_tree, run)
        return await self._delivery.ledger.usage_so_far(run.id, expected)

    def _waiting_for(self, run: Run) -> str:
        outage = self._delivery.storage.reason or self._delivery.accounting.reason
        invocation = self._held.by_id.get(run.id)
        return outage or (invocation.waiting_for if invocation else self._launcher.waiting_for(run))

    async def _shared(self, key: Hashable, ask: Callable[[], Awaitable[T]]) -> T:
        if key not in self._asking:
            self._asking[key] = asyncio.ensure_future(ask())
            self._asking[key].add_done_callback(partial(self._answered, key))
        answer: T = await asyncio.shield(self._asking[key])
        return answer

    def _answered(self, key: Hashable, answer: asyncio.Future[Any]) -> None:
        del self._asking[key]
        if not answer.cancelled():
            answer.exception()  # Its watchers may all have left.
