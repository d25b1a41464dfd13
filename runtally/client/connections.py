"""Reaches the two services, wherever they are, and decides how long to wait for a lost one."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import grpc

from runtally.client.callers import Caller
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.executor.v1.executor_pb2_grpc import ExecutorServiceStub
from service_kit.channels import open_aio_channel, rpc_errors
from service_kit.environment import variable
from service_kit.errors import FailedPrecondition, InvalidArgument, Unavailable

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub
    from runtally_api.executor.v1.executor_pb2_grpc import ExecutorServiceAsyncStub

T = TypeVar("T")

# Longer than a rolling restart or a takeover should take.
_PATIENCE_SECONDS = 300.0
_RETRY_SECONDS = 0.25
_CONNECTING = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)


class _Unreachable(Unavailable):
    """Its message names the service already."""


class Services:
    """The channels by service name. Remote ones have `addresses`, and embedded ones `drain`."""

    def __init__(
        self,
        channels: Mapping[str, grpc.aio.Channel],
        addresses: Mapping[str, str],
        drain: Callable[[float], Awaitable[None]] | None = None,
    ) -> None:
        self._channels = channels
        self.addresses = addresses
        self.drain = drain
        self.has_executor = "executor" in channels
        self.has_accounting = "accounting" in channels
        self.reached_executor = False
        self.caller = Caller()

    @cached_property
    def executor(self) -> ExecutorServiceAsyncStub:
        stub = ExecutorServiceStub(self._channel("executor"))
        self.caller.sign(stub)
        return stub

    @cached_property
    def accounting(self) -> AccountingServiceAsyncStub:
        stub = AccountingServiceStub(self._channel("accounting"))
        self.caller.sign(stub)
        return stub

    @property
    def optional_executor(self) -> ExecutorServiceAsyncStub | None:
        return self.executor if self.has_executor else None

    async def connect(self) -> None:
        """Learn whether a remote executor is there. One that never was is not waited for."""
        if self.reached_executor or self.drain:
            return
        channel = self._channel("executor")
        while (state := channel.get_state(try_to_connect=True)) in _CONNECTING:
            await channel.wait_for_state_change(state)
        self.reached_executor = state == grpc.ChannelConnectivity.READY

    @contextmanager
    def asking(self) -> Iterator[None]:
        """A call that fails in the block raises our own error, naming a service that is down."""
        try:
            with rpc_errors():
                yield
        except _Unreachable:
            raise
        except Unavailable as error:
            for service, address in self.addresses.items():
                state = self._channels[service].get_state()
                if state == grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                    cause = str(error).rpartition(": ")[2]
                    raise _Unreachable(
                        f"cannot reach the {service} service at {address} ({cause}); check "
                        f"RUNTALLY_{service.upper()}, and that `runtally serve {service}` "
                        "is running"
                    ) from error
            raise

    def _channel(self, service: str) -> grpc.aio.Channel:
        if service not in self._channels:
            raise FailedPrecondition(
                f"this needs the {service} service too; set RUNTALLY_{service.upper()}"
            )
        return self._channels[service]


class Patience:
    """Paces the retries of one call, once the executor is known to have been there."""

    def __init__(self, services: Services, seconds: float = _PATIENCE_SECONDS) -> None:
        self._services = services
        self._seconds = seconds
        self._lost_at: float | None = None

    async def retry(self, call: Callable[[], Awaitable[T]]) -> T:
        """For a call that is harmless to make twice."""
        while True:
            try:
                await self._services.connect()
                with self._services.asking():
                    return await call()
            except Unavailable as error:
                await self.wait_or_raise(error)

    def renew(self) -> None:
        """The executor has answered, so a later loss starts the clock again."""
        self._lost_at = None

    async def wait_or_raise(self, error: Unavailable) -> None:
        now = time.monotonic()
        self._lost_at = self._lost_at or now
        if not self._services.reached_executor or now - self._lost_at > self._seconds:
            raise error
        await asyncio.sleep(_RETRY_SECONDS)


def service_addresses(executor: str | None = None, accounting: str | None = None) -> dict[str, str]:
    """The given addresses, else the environment's. Empty means embedded."""
    addresses = {
        "executor": variable("RUNTALLY_EXECUTOR") if executor is None else executor,
        "accounting": variable("RUNTALLY_ACCOUNTING") if accounting is None else accounting,
    }
    return {service: address.strip() for service, address in addresses.items() if address.strip()}


@asynccontextmanager
async def open_services(
    addresses: Mapping[str, str], token: str, home: Path, database_url: str | None
) -> AsyncIterator[Services]:
    if not addresses:
        from runtally.embedded import open_embedded

        url = database_url or variable("RUNTALLY_DB")
        async with open_embedded(home, url) as embedded:
            channels = {"executor": embedded.executor, "accounting": embedded.accounting}
            yield Services(channels, {}, embedded.drain)
        return
    if database_url:
        raise InvalidArgument(
            "a database URL is for embedded mode; leave it out, or unset RUNTALLY_EXECUTOR and "
            "RUNTALLY_ACCOUNTING"
        )
    async with AsyncExitStack() as stack:
        channels = {
            service: await stack.enter_async_context(open_aio_channel(address, token=token))
            for service, address in addresses.items()
        }
        yield Services(channels, addresses)
