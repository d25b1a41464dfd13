"""Puts the notifier together with its sender: a task in a server, a process for a command."""

import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import grpc

from executor_service.delivery.assembly import Delivery
from executor_service.graph.fingerprints import short_hash
from executor_service.lifecycle.run import Run
from executor_service.notices.courier import Couriers
from executor_service.notices.notifier import Notifier, TargetsOf
from executor_service.notices.outbox import SERVERS, Outbox
from executor_service.notices.sending import Sender
from executor_service.settings import ExecutorSettings
from service_kit.background import in_background
from service_kit.database import Database


@asynccontextmanager
async def open_notifier(
    settings: ExecutorSettings,
    database: Database,
    delivery: Delivery,
    accounting: grpc.aio.Channel,
    targets_of: TargetsOf,
    held: Callable[[], Iterable[Run]],
) -> AsyncIterator[Notifier]:
    senders = _senders(settings, database)
    outbox = Outbox(database, senders)
    async with AsyncExitStack() as stack:
        sender = (
            Couriers(settings, database, outbox, senders)
            if settings.embedded
            else Sender(database, outbox, settings.data_dir)
        )
        options = _command_options(settings, database)
        notifier = Notifier(
            database, outbox, delivery, accounting, targets_of, sender.wake, options
        )
        stack.push_async_callback(sender.close)
        for chore in (sender.run, partial(notifier.watch_budgets, held)):
            await stack.enter_async_context(in_background(chore))
        yield notifier


def _senders(settings: ExecutorSettings, database: Database) -> str:
    if not settings.embedded:
        return SERVERS
    # A SQLite file may move, as it does between the containers of a scheduled job.
    machine = "" if database.is_sqlite else short_hash(os.uname().nodename, str(settings.data_dir))
    return f"commands {machine}".strip()


def _command_options(settings: ExecutorSettings, database: Database) -> list[str]:
    """A run of an embedded command is found only in the database that the command was given."""
    url = database.url
    is_usual = database.is_sqlite and Path(url.database or "") == settings.data_dir / "executor.db"
    if not settings.embedded or is_usual:
        return []
    has_password = url.password or "password" in url.query
    return ["--db", "THE_SAME_URL" if has_password else settings.database_url]
