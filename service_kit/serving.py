"""Hosts services on one gRPC listener. `service_kit.daemon` makes a whole server process of it."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import grpc

from service_kit.addresses import TcpAddress, is_unix_socket
from service_kit.channels import MAX_MESSAGE_BYTES
from service_kit.errors import FailedPrecondition
from service_kit.grpc_setup import forget_grpc_settings
from service_kit.handlers import Router
from service_kit.service import Service

if TYPE_CHECKING:
    from service_kit.health import Readiness
    from service_kit.tokens import Guard

_OPTIONS = [
    # Otherwise a second server silently shares the port.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
TCP_OPTIONS = [
    *_OPTIONS,
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]


@asynccontextmanager
async def serve(
    services: Sequence[Service],
    address: str,
    *,
    guard: "Guard | None" = None,
    credentials: grpc.ServerCredentials | None = None,
    readiness: "Readiness | None" = None,
    connection_age_seconds: float = 0,
    stop_grace_seconds: float = 0,
) -> AsyncIterator[str]:
    """Serve for the length of the block, and give the address that was bound.

    TCP takes a `guard`; a Unix socket is open to its owner alone. With `readiness`, health
    and reflection are served too. Draining the services is up to the caller, inside the block.
    """
    tcp = None if is_unix_socket(address) else TcpAddress.parse(address)
    if tcp and not guard:
        raise ValueError("a TCP listener needs a guard")
    options = list(TCP_OPTIONS if tcp else _OPTIONS)
    if connection_age_seconds:
        # An old connection takes no new calls, but is not cut: a call may wait hours for its run.
        options.append(("grpc.max_connection_age_ms", int(connection_age_seconds * 1000)))
    # A stream stays with its replica and its token, so it has to end some time.
    router = Router(services, guard, stream_seconds=2 * connection_age_seconds or None)
    server = grpc.aio.server(handlers=[router], options=options)
    forget_grpc_settings()
    if readiness:
        readiness.add_health_and_reflection(server, services)
    port = add_port(server, str(tcp or address), credentials)
    if not tcp:
        os.chmod(address.removeprefix("unix:"), 0o600)
    await server.start()
    try:
        yield str(TcpAddress(tcp.host, port)) if tcp else address
    finally:
        await server.stop(stop_grace_seconds)
        await router.wait_for_calls()


def add_port(
    server: grpc.aio.Server, target: str, credentials: grpc.ServerCredentials | None
) -> int:
    try:
        if credentials:
            return server.add_secure_port(target, credentials)
        return server.add_insecure_port(target)
    except RuntimeError as error:
        raise FailedPrecondition(
            f"cannot listen on {target}: it is in use, or not an address of this machine"
        ) from error
