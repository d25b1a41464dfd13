"""Puts together the parts that take events to disk and on to accounting."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import grpc

from executor_service.delivery.journal import Appender
from executor_service.delivery.ledger import Ledger
from executor_service.delivery.losses import LossCheck
from executor_service.delivery.patience import Outage
from executor_service.delivery.run_writer import RunWriter
from executor_service.delivery.shipper import Shipper
from executor_service.delivery.stream import EventStream
from executor_service.store.outbox import OutboxTable
from service_kit.background import in_background
from service_kit.database import Database
from service_kit.errors import RuntallyError
from service_kit.metrics import Gauge

DEPTH = Gauge("runtally_outbox_events", "Events that accounting has not acknowledged.")
AGE = Gauge("runtally_outbox_oldest_seconds", "The age of the oldest of those events.")

_OPENING_SECONDS = 30.0
# How long a closing executor tries to reach accounting, and then its database.
_PARTING_SECONDS = 3.0


class Delivery:
    def __init__(
        self, database: Database, accounting: grpc.aio.Channel, stream: EventStream
    ) -> None:
        self.storage = Outage("the executor's database")
        self.accounting = Outage("the accounting service")
        self.shipper = Shipper(OutboxTable(database), stream, self.storage, self.accounting)
        self.writer = RunWriter(database, self.shipper)
        self.ledger = Ledger(accounting, database, self.shipper)
        self.appender = Appender(database, self.shipper, self.storage)


@asynccontextmanager
async def open_delivery(
    database: Database, accounting: grpc.aio.Channel, for_events: grpc.aio.Channel
) -> AsyncIterator[Delivery]:
    """What is not shipped when it closes stays in the outbox, for another executor."""
    stream = EventStream(for_events, from_executor=True)
    delivery = Delivery(database, accounting, stream)
    shipper = delivery.shipper
    losses = LossCheck(database, accounting, shipper)
    DEPTH.track(shipper.waiting_events)
    AGE.track(shipper.longest_wait_seconds)
    async with AsyncExitStack() as stack:
        for close in (delivery.appender.close, delivery.writer.close, stream.aclose):
            stack.push_async_callback(close)
        for loop in (shipper.run, shipper.keep_tidy, losses.run):
            await stack.enter_async_context(in_background(loop))
        # Before anyone reads a total. If it fails, the background task tries again.
        await _try(losses.check, _OPENING_SECONDS)
        try:
            yield delivery
        finally:
            await _try(shipper.flush, _PARTING_SECONDS)
            await _try(shipper.tidy, _PARTING_SECONDS)


async def _try(step: Callable[[], Awaitable[None]], seconds: float) -> None:
    with suppress(TimeoutError, RuntallyError):
        async with asyncio.timeout(seconds):
            await step()
