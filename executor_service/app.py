"""Puts an executor together, and takes it apart again."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import grpc

from executor_service.delivery.assembly import open_delivery
from executor_service.engine.control import RunControl
from executor_service.engine.dispatch import EMBEDDED, Dispatcher
from executor_service.engine.lease import Lease
from executor_service.engine.plant import Plant
from executor_service.engine.presence import Presence
from executor_service.engine.upkeep import Upkeep
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.outcomes import Stopped, StopReason
from executor_service.processes.watchdog import Watchdog
from executor_service.rpc.servicer import ROLES, ExecutorServicer
from executor_service.settings import ExecutorSettings
from executor_service.store import leases, tables
from runtally_api.executor.v1.executor_pb2 import DESCRIPTOR
from service_kit.background import in_background
from service_kit.database import Database
from service_kit.errors import RuntallyError, Unavailable
from service_kit.home import private_dir
from service_kit.metrics import Gauge
from service_kit.migrations import Schema, ensure_schema
from service_kit.service import Service

SCHEMA = Schema("executor", tables.metadata, Path(__file__).parent / "migrations", head="0001")

ACTIVE = Gauge("runtally_runs_active", "Runs that this executor holds, sub-runs included.")

# How long a closing executor tries to reach its database.
_PARTING_SECONDS = 3.0


@asynccontextmanager
async def open_executor(
    settings: ExecutorSettings, accounting: grpc.aio.Channel, for_events: grpc.aio.Channel
) -> AsyncIterator[Service]:
    """Both channels lead to accounting. With several replicas there they must be two.

    A channel's calls go to the replicas in turn, so on one channel a stream followed by a question
    would put every stream on the same replica.
    """
    async with AsyncExitStack() as stack:
        private_dir(settings.data_dir)
        database = _open_database(stack, settings)
        await ensure_schema(database, SCHEMA)

        holder = f"{os.uname().nodename}-{os.urandom(6).hex()}"
        presence = None
        if settings.embedded:
            holder = EMBEDDED + holder
            folder = settings.data_dir / "processes" / short_hash(_identity(database))
            presence = Presence(folder, holder)
            stack.callback(presence.close)
            watchdog = Watchdog(holder, None, presence.nodes_descriptor)
        else:
            watchdog = Watchdog(holder, settings.trusted_seconds, None)
        stack.callback(watchdog.close)

        delivery = await stack.enter_async_context(open_delivery(database, accounting, for_events))
        plant = Plant(settings, database, delivery, holder, watchdog)
        ACTIVE.track(plant.active.__len__)
        # A server's renewals must not queue behind a burst of other work.
        lease = Lease(plant, database if presence else _open_database(stack, settings))
        dispatcher = Dispatcher(plant, lease)
        upkeep = Upkeep(plant, dispatcher, presence)
        stack.push_async_callback(_depart, plant, lease, presence)
        for loop in [lease.keep, *upkeep.loops()]:
            await stack.enter_async_context(in_background(loop))
        stack.push_async_callback(_drain, plant, dispatcher, 0)

        await upkeep.catch_up()
        yield Service(
            DESCRIPTOR.services_by_name["ExecutorService"],
            ExecutorServicer(plant, RunControl(plant, dispatcher, presence)),
            ROLES,
            partial(_check_ready, plant),
            partial(_drain, plant, dispatcher),
        )


def _open_database(stack: AsyncExitStack, settings: ExecutorSettings) -> Database:
    frozen_seconds = min(10, settings.lease_seconds / 3)
    return stack.enter_context(
        closing(Database(settings.database_url, frozen_seconds=frozen_seconds))
    )


def _identity(database: Database) -> str:
    """Tells databases apart that share a data directory, and stays if that directory moves."""
    name = database.url.database or ""
    return Path(name).name if database.is_sqlite else f"{database.url.host}/{name}"


async def _check_ready(plant: Plant) -> None:
    """Accounting is not asked: runs go on while it is down."""
    await plant.database.read(leases.is_live, plant.database, plant.holder)
    if plant.storage.reason:
        raise Unavailable(plant.storage.reason)


async def _drain(plant: Plant, dispatcher: Dispatcher, seconds: float) -> None:
    """Start no more nodes, give those in flight some time, then stop them."""
    plant.draining = True
    if dispatcher.tasks and seconds:
        await asyncio.wait(dispatcher.tasks, timeout=seconds)
    while dispatcher.tasks:
        if plant.settings.embedded:
            for invocation in list(plant.active.values()):
                invocation.scope.stop(Stopped(StopReason.SHUTDOWN, "it was interrupted"))
        else:
            plant.let_go(Stopped(StopReason.SHUTDOWN, "its executor shut down"))
        await asyncio.wait(dispatcher.tasks, timeout=0.1)


async def _depart(plant: Plant, lease: Lease, presence: Presence | None) -> None:
    with suppress(TimeoutError, RuntallyError):
        async with asyncio.timeout(_PARTING_SECONDS):
            await lease.release()
            if presence and not plant.given_up:
                presence.forget(plant.holder)
