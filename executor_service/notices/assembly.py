"""Puts the notifier together with its sender: a task in a server, a process for a command."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import grpc

from executor_service.delivery.assembly import Delivery
from executor_service.delivery.patience import is_set_within
from executor_service.graph.fingerprints import short_hash
from executor_service.lifecycle.run import Run
from executor_service.notices.courier import start_courier
from executor_service.notices.notifier import Notifier, TargetsOf
from executor_service.notices.outbox import SERVERS, Outbox
from executor_service.notices.sending import Sender
from executor_service.settings import ExecutorSettings
from service_kit.background import in_background
from service_kit.database import Database
from service_kit.environment import variable
from service_kit.errors import InvalidArgument, RuntallyError, Unavailable

WAIT_VARIABLE = "RUNTALLY_NOTIFY_WAIT"

# How long a command that has made a notice stays for it, unless the variable says otherwise.
_MOMENT_SECONDS = 1.5
# How often a server looks for notices that another has left.
_LOOK_SECONDS = 5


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
        sender: Couriers | Sender
        if settings.embedded:
            sender = Couriers(settings, database, outbox, senders)
            loop = sender.run
        else:
            sender = Sender(database, outbox, settings.data_dir)
            loop = partial(_keep_sending, sender)
        options = _command_options(settings, database)
        notifier = Notifier(
            database, outbox, delivery, accounting, targets_of, sender.wake, options
        )
        stack.push_async_callback(sender.close)
        for chore in (loop, partial(notifier.watch_budgets, held)):
            await stack.enter_async_context(in_background(chore))
        yield notifier


async def _keep_sending(sender: Sender) -> None:
    while True:
        seconds = None
        with suppress(Unavailable):
            seconds = await sender.start_due()
        await sender.rest(seconds, _LOOK_SECONDS)


class Couriers:
    """Starts background processes for a command's notices, and for those that others have left."""

    def __init__(
        self, settings: ExecutorSettings, database: Database, outbox: Outbox, senders: str
    ) -> None:
        self._start = partial(start_courier, settings, senders)
        self._database = database
        self._outbox = outbox
        self._chosen_wait = _chosen_wait()
        self._news = asyncio.Event()
        self._made_notices = False
        self._starting: asyncio.Task[asyncio.Event] | None = None

    def wake(self) -> None:
        self._made_notices = True
        self._news.set()

    async def run(self) -> None:
        while await self._news.wait():
            self._news.clear()
            self._starting = asyncio.create_task(self._start())
            # Notices that come meanwhile share the next process.
            await is_set_within(await asyncio.shield(self._starting), _MOMENT_SECONDS)

    async def close(self) -> None:
        usual_wait = _MOMENT_SECONDS if self._made_notices else 0
        wait = usual_wait if self._chosen_wait is None else self._chosen_wait
        # What cannot be started now stays in the outbox.
        with suppress(RuntallyError, OSError, TimeoutError):
            started = [await self._starting] if self._starting else []
            if self._news.is_set() or (not started and await self._is_any_due()):
                started.append(await self._start())
            async with asyncio.timeout(wait):
                for has_tried in started:
                    await has_tried.wait()

    async def _is_any_due(self) -> bool:
        async with asyncio.timeout(_MOMENT_SECONDS):
            seconds = await self._database.read(self._outbox.seconds_until_due)
        return seconds is not None and seconds <= 0


def _chosen_wait() -> int | None:
    text = variable(WAIT_VARIABLE).strip()
    if text and not (text.isdecimal() and len(text) < 6):
        raise InvalidArgument(f"{WAIT_VARIABLE} is {text[:40]!r}; give whole seconds, such as 30")
    return int(text) if text else None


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
