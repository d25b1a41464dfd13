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
from contextlib import closing
from pathlib import Path

from executor_service.graph.fingerprints import short_hash
from executor_service.notices.outbox import Outbox
from executor_service.notices.sending import Sender, python_running
from executor_service.settings import ExecutorSettings
from executor_service.workspaces.locks import open_lock, try_lock
from service_kit.database import Database
from service_kit.errors import RuntallyError
from service_kit.home import private_opener
from service_kit.logs import configure_logging, get_logger

LOG_FILE = "notices.log"

_LOOK_SECONDS = 5


async def start_courier(settings: ExecutorSettings, senders: str) -> asyncio.Event:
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
    seconds = await _send_due(sender)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while seconds is not None:
        # Whoever holds this lock has the same variables, and so can send the same notices.
        shared = short_hash(*await database.read(outbox.variables_shared))
        lock = open_lock(data_dir / "locks" / f"courier-{shared}")
        if not try_lock(lock):
            return
        while seconds is not None:
            await sender.rest(seconds, _LOOK_SECONDS)
            if not data_dir.exists():
                return
            seconds = await _send_due(sender)
        os.close(lock)
        # Another courier may have left a notice to us just before that.
        seconds = await database.read(outbox.seconds_until_due)


async def _send_due(sender: Sender) -> float | None:
    while True:
        seconds = await sender.start_due()
        if not sender.is_busy:
            return seconds
        await sender.rest(seconds, _LOOK_SECONDS)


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
