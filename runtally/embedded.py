"""Both services in this process, for the length of one command, over real gRPC."""

import asyncio
import os
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import grpc

from accounting_service.app import open_accounting
from executor_service.app import open_executor
from executor_service.settings import ExecutorSettings
from runtally.home_files import default_database_url, default_prices_file
from service_kit import reserve
from service_kit.channels import open_aio_channel
from service_kit.home import private_dir
from service_kit.serving import serve

# A socket's whole path has to fit in about 100 bytes, and gRPC reads it as a URI.
_FIT_FOR_SOCKETS = re.compile(r"[\w./-]{1,60}", re.ASCII)
_CLOSING_SECONDS = 1.0


@dataclass(frozen=True)
class Embedded:
    executor: grpc.aio.Channel
    accounting: grpc.aio.Channel
    # Stops calls as `shutdown` after the given seconds, and pauses their runs.
    drain: Callable[[float], Awaitable[None]]


@asynccontextmanager
async def open_embedded(home: Path, database_url: str = "") -> AsyncIterator[Embedded]:
    """With a `database_url` both services use that database, else each has a file in `home`."""
    private_dir(home)
    await asyncio.to_thread(reserve.keep, home)
    accounting_url = database_url or default_database_url(home, "accounting")
    executor_url = database_url or default_database_url(home, "executor")
    settings = ExecutorSettings(executor_url, data_dir=home, embedded=True)
    # Stopped at once, a server cuts a connection that is still closing, and gRPC logs that.
    serving = partial(serve, stop_grace_seconds=_CLOSING_SECONDS)
    with _folder_for_sockets() as sockets:
        # The executor sends events as it opens and as it closes, so accounting serves around it.
        async with (
            open_accounting(accounting_url, default_prices_file(home)) as accounting,
            serving([accounting], f"unix:{sockets}/accounting") as accounting_address,
            open_aio_channel(accounting_address) as accounting_channel,
            open_executor(settings, accounting_channel, accounting_channel) as executor,
            serving([executor], f"unix:{sockets}/executor") as executor_address,
            open_aio_channel(executor_address) as executor_channel,
        ):
            assert executor.drain
            yield Embedded(executor_channel, accounting_channel, executor.drain)


def _folder_for_sockets() -> tempfile.TemporaryDirectory[str]:
    usual = os.environ.get("TMPDIR", "")
    # The last is in memory, for when the disk is full.
    *preferred, last = filter(os.path.isdir, [usual, "/tmp", "/dev/shm"])
    for parent in filter(_FIT_FOR_SOCKETS.fullmatch, map(os.path.abspath, preferred)):
        with suppress(OSError):
            return tempfile.TemporaryDirectory(prefix="runtally-", dir=parent)
    return tempfile.TemporaryDirectory(prefix="runtally-", dir=last)
