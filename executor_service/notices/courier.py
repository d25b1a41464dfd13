"""The background process that sends the notices of embedded commands, so that they can exit.

It tries all that is due, and then closes its stdout. If something is left, one such process stays
to try again. Its input is a JSON list of the database's URL, the data directory and `senders`.
"""

import asyncio
import json
import os
import subprocess
import sys
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from executor_service.delivery.patience import is_set_within
from executor_service.graph.fingerprints import short_hash
from executor_service.notices.outbox import Outbox
from executor_service.notices.sending import Sender, python_running
from executor_service.settings import ExecutorSettings
from executor_service.workspaces.locks import open_lock, try_lock
from service_kit.database import Database
from service_kit.environment import variable
from service_kit.errors import InvalidArgument, RuntallyError
from service_kit.home import private_opener
from service_kit.logs import configure_logging, get_logger

LOG_FILE = "notices.log"
WAIT_VARIABLE = "RUNTALLY_NOTIFY_WAIT"

# How long a command that has made a notice stays for it, unless the variable says otherwise.
_MOMENT_SECONDS = 1.5


class Couriers:
    """Starts background processes for a command's notices, and for those that others have left."""

    def __init__(
        self, settings: ExecutorSettings, database: Database, outbox: Outbox, senders: str
    ) -> None:
        self._start = partial(_start_courier, settings, senders)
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


async def _start_courier(settings: ExecutorSettings, senders: str) -> asyncio.Event:
    """The event is set when it has tried all that was due."""
    loop, has_tried = asyncio.get_running_loop(), asyncio.Event()
    orders = json.dumps([settings.database_url, str(settings.data_dir.absolute()), senders])
    process = await asyncio.to_thread(_spawn, settings.data_dir, orders)

    def watch() -> None:
        assert process.stdout
        with process:
            process.stdout.read()
            if not loop.is_closed():
                loop.call_soon_threadsafe(has_tried.set)

    # asyncio would end a process of its own when the command exits.
    threading.Thread(target=watch, name="courier", daemon=True).start()
    return has_tried


def _spawn(data_dir: Path, orders: str) -> subprocess.Popen[bytes]:
    with open(data_dir / LOG_FILE, "ab", opener=private_opener) as log:
        process = subprocess.Popen(
            python_running("executor_service.notices.courier"),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    assert process.stdin
    with process.stdin:
        process.stdin.write(orders.encode())
    return process


async def _deliver(database: Database, outbox: Outbox, data_dir: Path) -> None:
    sender = Sender(database, outbox, data_dir)
    seconds = await sender.send_due()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while seconds is not None:
        # Whoever holds this lock has the same variables, and so can send the same notices.
        shared = short_hash(*await database.read(outbox.variables_shared))
        lock = open_lock(data_dir / "locks" / f"courier-{shared}")
        if not try_lock(lock):
            return
        while seconds is not None:
            await sender.rest(seconds)
            if not data_dir.exists():
                return
            seconds = await sender.send_due()
        os.close(lock)
        # Another courier may have left a notice to us just before that.
        seconds = await database.read(outbox.seconds_until_due)


def main() -> None:
    database_url, data_dir, senders = json.load(sys.stdin)
    configure_logging(as_json=True)
    try:
        with closing(Database(database_url)) as database:
            asyncio.run(_deliver(database, Outbox(database, senders), Path(data_dir)))
    except RuntallyError as error:
        get_logger(__name__).warning("notices_left_for_a_later_command", error=str(error))


if __name__ == "__main__":
    main()
