"""The recorder for asyncio programs. The blocking one is built on it."""

import asyncio
import os
import uuid
import warnings
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Self

import grpc

from runtally.client.connections import service_addresses
from runtally.recorder.delivery import Courier
from runtally.recorder.journal import Attempt, Journal
from runtally.recorder.spool import Spool
from runtally.recorder.usage import usages_of
from service_kit.addresses import TcpAddress, is_unix_socket
from service_kit.channels import open_aio_channel
from service_kit.environment import variable
from service_kit.errors import FailedPrecondition
from service_kit.home import home_dir


@dataclass
class AsyncStep:
    """One attempt of a node. Its `output` is kept if the block ends without an exception."""

    _journal: Journal
    _attempt: Attempt
    output: str = ""

    async def record(
        self, usage: object, *, model: str = "", response_id: str = "", time: datetime | None = None
    ) -> None:
        """Add one response. A later report with the same `response_id` replaces this one."""
        reports = usages_of(usage, model, response_id, time)
        await _written(partial(self._journal.report, self._attempt, reports))


class AsyncRecorder:
    """Records usage under `run_id`. Use it with `async with`.

    Events go to `accounting` (default: RUNTALLY_ACCOUNTING, else the embedded ledger in `home`).
    They are on disk when a method returns, and are delivered in the background. What is left after
    `close_timeout` seconds is delivered by the next recorder with the same home and destination.
    """

    def __init__(
        self,
        run_id: str,
        *,
        workflow: str = "",
        labels: Mapping[str, str] | None = None,
        parent_run_id: str = "",
        project: str = "",
        user: str = "",
        accounting: str | None = None,
        token: str = "",
        home: str | os.PathLike[str] | None = None,
        close_timeout: float = 10.0,
    ) -> None:
        self.run_id = run_id
        self._origin = workflow, dict(labels or {}), parent_run_id, project, user
        self._home = Path(home).absolute() if home else home_dir()
        self._close_timeout = close_timeout
        addresses = service_addresses(accounting=accounting)
        if addresses and "accounting" not in addresses:
            raise FailedPrecondition("RUNTALLY_EXECUTOR is set; set RUNTALLY_ACCOUNTING too")
        addresses.pop("executor", None)
        # Events wait for the address that they were recorded for, so it must be a possible one.
        if addresses and not is_unix_socket(addresses["accounting"]):
            for part in addresses["accounting"].split(","):
                TcpAddress.parse(part)
        self._connect = partial(_channel_to, addresses.get("accounting"), token, self._home)
        # Hashed, because a database URL may hold a password.
        ledger = addresses.get("accounting") or variable("RUNTALLY_DB")
        self._destination = sha256(os.fsencode(ledger)).hexdigest()
        self._journal: Journal | None = None

    async def __aenter__(self) -> Self:
        self._spool = await asyncio.to_thread(Spool, self._home / "recorder.db", self._destination)
        writer = uuid.uuid4().hex
        self._courier = Courier(self._spool, writer, self._connect)
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._courier.wake)
        self._journal = Journal(self._spool, writer, self.run_id, wake)
        try:
            await _written(partial(self._journal.start, *self._origin))
        except BaseException:
            await self._release()
            raise
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        try:
            await _written(partial(self.journal.end, error))
            delivered = await self.flush(self._close_timeout)
            if not delivered and self._spool.last_sequence(self.journal.writer):
                warnings.warn(
                    f"some events of run {self.run_id} are not delivered yet "
                    f"({self._courier.last_error}); they are safe in {self._spool.path}, and the "
                    "next recorder with the same home and accounting address sends them",
                    stacklevel=2,
                )
        finally:
            await self._release()

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            raise FailedPrecondition("the recorder is not open; use it in a `with` block")
        return self._journal

    async def record(
        self,
        usage: object,
        *,
        model: str = "",
        node: str = "model",
        response_id: str = "",
        time: datetime | None = None,
    ) -> None:
        """Add one finished response: an SDK's response, its `usage`, or either as a dict."""
        reports = usages_of(usage, model, response_id, time)
        await _written(partial(self.journal.response, node, reports))

    @asynccontextmanager
    async def step(
        self, node: str, *, iteration: str = "", spends_nothing: bool = False
    ) -> AsyncIterator[AsyncStep]:
        """Work that may spend. If it raises, or the process dies, its usage is a lower bound."""
        journal = self.journal
        attempt = await asyncio.to_thread(journal.start_attempt, node, iteration, spends_nothing)
        step = AsyncStep(journal, attempt)
        try:
            yield step
        except BaseException as error:
            await _written(partial(journal.end_attempt, attempt, "", error))
            raise
        await _written(partial(journal.end_attempt, attempt, step.output, None))

    async def flush(self, timeout: float = 10.0) -> bool:
        """Wait until accounting has everything. False if the seconds run out first."""
        return self._journal is None or await self._courier.flush(timeout)

    async def _release(self) -> None:
        self._journal = None
        try:
            await self._courier.stop()
        finally:
            self._spool.close()


@asynccontextmanager
async def _channel_to(
    address: str | None, token: str, home: Path
) -> AsyncIterator[grpc.aio.Channel]:
    if address:
        async with open_aio_channel(address, token=token) as channel:
            yield channel
    else:
        from runtally.embedded import open_embedded

        async with open_embedded(home, variable("RUNTALLY_DB")) as embedded:
            yield embedded.accounting


async def _written(write: partial[None]) -> None:
    """Money that was spent is written down even if the task is cancelled meanwhile."""
    writing = asyncio.get_running_loop().run_in_executor(None, write)
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        await writing
        raise
