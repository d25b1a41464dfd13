"""Puts an executor together, and takes it apart again.

A server and an embedded command get different settings and chores here, and the same engine.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    closing,
    suppress,
)
from functools import partial
from pathlib import Path

import grpc

from executor_service.delivery.assembly import Delivery, open_delivery
from executor_service.delivery.journal import Journal
from executor_service.engine.dispatch import Dispatcher
from executor_service.engine.driver import Driver
from executor_service.engine.execution import Execution
from executor_service.engine.invocation import HeldRuns
from executor_service.engine.lease import Lease
from executor_service.engine.loading import WorkflowCache
from executor_service.engine.run_store import RunStore
from executor_service.engine.slots import Slots
from executor_service.engine.upkeep import Upkeep
from executor_service.engine.work import Supervision
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.outcomes import Stopped, StopReason
from executor_service.graph.targets import Target
from executor_service.launchers.interface import Launcher
from executor_service.launchers.local import LocalLauncher
from executor_service.launchers.presence import EMBEDDED, Presence
from executor_service.lifecycle.run import Run
from executor_service.notices.assembly import open_notifier
from executor_service.processes.watchdog import Watchdog
from executor_service.rpc.control import RunControl
from executor_service.rpc.servicer import ROLES, ExecutorServicer
from executor_service.settings import ExecutorSettings
from executor_service.store import gauges, leases, tables
from runtally_api.executor.v1.executor_pb2 import DESCRIPTOR
from service_kit.background import in_background
from service_kit.database import Database
from service_kit.errors import FailedPrecondition, RuntallyError, Unavailable
from service_kit.extras import install_command
from service_kit.home import private_dir
from service_kit.metrics import Gauge, before_each_scrape
from service_kit.migrations import Schema, ensure_schema
from service_kit.service import Service

SCHEMA = Schema("executor", tables.metadata, Path(__file__).parent / "migrations", head="0002")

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

        holder, presence = f"{os.uname().nodename}-{os.urandom(6).hex()}", None
        if settings.embedded:
            holder = EMBEDDED + holder
            folder = settings.data_dir / "processes" / short_hash(_identity(database))
            presence = stack.enter_context(closing(Presence(folder, holder)))
        delivery = await stack.enter_async_context(open_delivery(database, accounting, for_events))
        store, workflows = RunStore(database, delivery, holder), WorkflowCache(database)
        launcher: Launcher = _open_local_launcher(stack, settings, store, holder, presence)
        is_alive = partial(_is_alive, database, presence)
        if settings.pods:
            pods = _open_pod_launcher(settings, holder, launcher, workflows, is_alive)
            launcher = await stack.enter_async_context(pods)

        open_journal = partial(Journal, delivery.appender)
        held = HeldRuns(Slots(settings.max_runs), open_journal, settings.shares_runs)
        ACTIVE.track(held.by_id.__len__)
        stack.enter_context(before_each_scrape(partial(gauges.count_runs, database)))
        # A server's renewals must not queue behind a burst of other work.
        for_lease = database if presence else _open_database(stack, settings)
        seconds = settings.lease_seconds
        lease = Lease(
            for_lease, holder, seconds, settings.trusted_seconds, held.let_go, launcher.beat
        )
        supervision = Supervision(lease, delivery.shipper)
        execution = Execution(settings.data_dir, launcher, store, delivery, workflows, supervision)
        max_queued = settings.max_queued if settings.shares_runs else None
        targets_of, held_runs = partial(_targets_of, workflows), partial(_runs_in, held)
        notifier = await stack.enter_async_context(
            open_notifier(settings, database, delivery, accounting, targets_of, held_runs)
        )
        driver = Driver(execution, store, delivery, held, notifier, settings.data_dir)
        dispatcher = Dispatcher(database, delivery, driver, held, lease, max_queued)
        control = RunControl(
            settings, launcher, database, delivery.ledger, workflows, dispatcher, held, is_alive
        )

        upkeep = Upkeep(database, delivery, dispatcher, held, lease)
        stack.push_async_callback(_depart, held, lease, presence)
        await stack.enter_async_context(in_background(partial(lease.keep, delivery.storage)))
        for chore in _chores(upkeep, settings, presence):
            await stack.enter_async_context(in_background(chore))
        stack.push_async_callback(_drain, held, dispatcher, 0)
        if presence:
            # First bring in what other commands have left. On a full disk, reading still works.
            with suppress(TimeoutError, RuntallyError):
                async with asyncio.timeout(seconds / 2):
                    await delivery.shipper.ship_stored()
                    await upkeep.recover_dead_commands(presence)
        yield Service(
            DESCRIPTOR.services_by_name["ExecutorService"],
            ExecutorServicer(
                control, database, delivery, workflows, held, launcher, settings.data_dir
            ),
            ROLES,
            partial(_check_ready, database, delivery, holder),
            partial(_drain, held, dispatcher),
        )


def _open_local_launcher(
    stack: AsyncExitStack,
    settings: ExecutorSettings,
    store: RunStore,
    holder: str,
    presence: Presence | None,
) -> Launcher:
    descriptor = presence.nodes_descriptor if presence else None
    watchdog = Watchdog(holder, descriptor, has_beats=bool(settings.trusted_seconds))
    stack.callback(watchdog.close)
    return LocalLauncher(settings.data_dir, watchdog, store.is_over, settings.embedded)


def _open_pod_launcher(
    settings: ExecutorSettings,
    holder: str,
    local: Launcher,
    workflows: WorkflowCache,
    is_alive: Callable[[str], Awaitable[bool]],
) -> AbstractAsyncContextManager[Launcher]:
    try:
        from executor_service.launchers.pods.launcher import open_pod_launcher
    except ImportError:
        raise FailedPrecondition(
            f"the Kubernetes client is not installed; run `{install_command('kubernetes')}`"
        ) from None
    return open_pod_launcher(settings, holder, local, workflows.workflow_of, is_alive)


def _chores(
    upkeep: Upkeep, settings: ExecutorSettings, presence: Presence | None
) -> list[Callable[[], Awaitable[None]]]:
    if presence is None:
        return [upkeep.watch_own_runs, upkeep.ship_leftovers, upkeep.serve_queue]
    return [
        upkeep.watch_own_runs,
        partial(upkeep.watch_other_commands, presence),
        partial(upkeep.give_up_when_stuck, settings.lease_seconds / 2),
    ]


async def _targets_of(workflows: WorkflowCache, run: Run) -> tuple[Target, ...]:
    """Notices are sent from here, where a run that has a pod may read nothing."""
    targets = (await workflows.workflow_of(run)).settings.notify
    has_pod = bool(run.request.pod_folder)
    return tuple(each for each in targets if not (has_pod and each.can_read_its_machine))


def _runs_in(held: HeldRuns) -> list[Run]:
    return [invocation.run for invocation in held.by_id.values()]


def _open_database(stack: AsyncExitStack, settings: ExecutorSettings) -> Database:
    frozen_seconds = min(10, settings.lease_seconds / 3)
    return stack.enter_context(
        closing(Database(settings.database_url, frozen_seconds=frozen_seconds))
    )


def _identity(database: Database) -> str:
    """Tells databases apart that share a data directory, and stays if that directory moves."""
    name = database.url.database or ""
    return Path(name).name if database.is_sqlite else f"{database.url.host}/{name}"


async def _is_alive(database: Database, presence: Presence | None, holder: str) -> bool:
    if presence and presence.is_alive(holder):
        return True
    return await database.read(leases.is_live, database, holder)


async def _check_ready(database: Database, delivery: Delivery, holder: str) -> None:
    """Accounting is not asked: runs go on while it is down."""
    await database.read(leases.is_live, database, holder)
    if delivery.storage.reason:
        raise Unavailable(delivery.storage.reason)


async def _drain(held: HeldRuns, dispatcher: Dispatcher, seconds: float) -> None:
    """Start no more nodes, give those in flight some time, then stop them."""
    held.draining = True
    if dispatcher.tasks and seconds:
        await asyncio.wait(dispatcher.tasks, timeout=seconds)
    while dispatcher.tasks:
        if held.is_handing_over:
            held.let_go(Stopped(StopReason.SHUTDOWN, "its executor shut down"))
        else:
            held.stop_nodes(Stopped(StopReason.SHUTDOWN, "it was interrupted"))
        await asyncio.wait(dispatcher.tasks, timeout=0.1)


async def _depart(held: HeldRuns, lease: Lease, presence: Presence | None) -> None:
    with suppress(TimeoutError, RuntallyError):
        async with asyncio.timeout(_PARTING_SECONDS):
            await lease.release()
            if presence and not held.given_up:
                presence.forget(lease.holder)
