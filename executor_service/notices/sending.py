"""Takes notices from the outbox to their targets, and tries again after a failure."""

import asyncio
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from executor_service.delivery.events import brief
from executor_service.delivery.patience import is_set_within
from executor_service.notices import addresses
from executor_service.notices.outbox import Letter, Outbox, Taken
from service_kit.background import stop_task
from service_kit.database import Database
from service_kit.errors import RuntallyError, Unavailable
from service_kit.logs import get_logger
from service_kit.masking import hide_variables
from service_kit.metrics import Counter

log = get_logger(__name__)

TRIES = Counter("runtally_notice_tries_total", "Tries to send a notice.", ["result"])

SEND_SECONDS = 30
# After this long, a notice whose sender has died is sent by another.
_TAKEN_SECONDS = SEND_SECONDS + 10
# How often to look for notices that another process has left.
_LOOK_SECONDS = 5
_TARGETS_AT_ONCE = 16
_ERROR_BYTES = 4096


class Sender:
    """Each target gets one notice at a time, so one that hangs holds up no other."""

    def __init__(self, database: Database, outbox: Outbox, data_dir: Path) -> None:
        self._database = database
        self._outbox = outbox
        self._data_dir = data_dir
        # By target.
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    async def run(self) -> None:
        while True:
            seconds = None
            with suppress(Unavailable):
                seconds = await self._start_due()
            await self.rest(seconds)

    async def send_due(self) -> float | None:
        """Try all that is due. Returns the seconds until more is, or None if none waits."""
        while True:
            seconds = await self._start_due()
            # A try that ended meanwhile may have changed what is due.
            if not (self._sending or self._news.is_set()):
                return seconds
            await self.rest(seconds)

    async def _start_due(self) -> float | None:
        self._news.clear()
        while len(self._sending) < _TARGETS_AT_ONCE:
            busy = list(self._sending)
            seconds = await self._database.read(self._outbox.seconds_until_due, busy)
            if seconds is None or seconds > 0:
                return seconds
            if not (taken := await self._database.write(self._outbox.take, busy, _TAKEN_SECONDS)):
                # Another sender is taking it.
                return 0.1
            self._sending[taken.target] = asyncio.create_task(self._try(taken))
        return SEND_SECONDS

    async def rest(self, seconds: float | None) -> None:
        """Returns early when a try ends, or on `wake`."""
        await is_set_within(self._news, min(seconds or _LOOK_SECONDS, _LOOK_SECONDS))

    async def close(self) -> None:
        for task in list(self._sending.values()):
            await stop_task(task)

    async def _try(self, taken: Taken) -> None:
        letter, database = taken.letter, self._database
        try:
            try:
                await send(letter, self._data_dir)
            except (RuntallyError, OSError, ValueError) as error:
                again = await database.write(self._outbox.postpone, taken)
                TRIES.inc(result="failed" if again else "given_up")
                log.warning(
                    "notice_not_sent" if again else "notice_given_up",
                    notice=taken.id,
                    run=letter.notice.run_id,
                    target=addresses.name_of(letter.target),
                    error=brief(str(error), 500),
                )
            else:
                TRIES.inc(result="sent")
                await database.write(self._outbox.close, taken)
        except RuntallyError as error:
            log.warning("notice_try_not_stored", notice=taken.id, error=str(error))
        finally:
            del self._sending[taken.target]
            self.wake()


async def send(letter: Letter, data_dir: Path) -> None:
    """Raises unless the target has taken the notice."""
    command, given, environment = await asyncio.to_thread(_prepare, letter, data_dir)
    with tempfile.TemporaryFile() as errors:
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=letter.directory if os.path.isdir(letter.directory) else data_dir,
            env=environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
        )
        try:
            await asyncio.wait_for(process.communicate(given), SEND_SECONDS)
        except TimeoutError:
            raise Unavailable(f"no answer within {SEND_SECONDS} s") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        if process.returncode:
            errors.seek(0)
            said = errors.read(_ERROR_BYTES).decode(errors="replace").strip()
            raise Unavailable(said or f"exit status {process.returncode}")


def _prepare(letter: Letter, data_dir: Path) -> tuple[list[str], bytes, dict[str, str]]:
    """The program that sends the letter, its input and its environment."""
    target, environment = letter.target, addresses.environment_for(letter.directory)
    hide_variables(environment)
    addresses.hide_secrets(target, environment)
    if target.command:
        given = msgspec.json.encode(letter.notice) + b"\n"
        return ["bash", "-c", target.command], given, environment
    address = addresses.address_of(target, environment)
    key = (address.secret or addresses.own_key(data_dir)) if address.is_webhook else ""
    given = msgspec.json.encode([address.url, key, letter.notice])
    return python_running("executor_service.notices.posting"), given, environment


def python_running(module: str) -> list[str]:
    """With -P, a project's own modules cannot stand in for ours."""
    return [sys.executable, "-P", "-m", module]
