"""A whole server process: access, listeners, probes, signals and an orderly stop."""

import asyncio
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import grpc

from service_kit.addresses import TcpAddress, is_unix_socket
from service_kit.environment import set_variable, take_secrets
from service_kit.errors import InvalidArgument
from service_kit.health import Readiness
from service_kit.logs import capture_library_logs, configure_logging, get_logger
from service_kit.service import Service
from service_kit.serving import serve
from service_kit.status_port import status_port
from service_kit.tls import plaintext_allowed, server_credentials, server_ssl_context
from service_kit.tokens import Guard, server_guard

# After the drain, RPCs in flight get this long. Streams are then cut, and their callers reconnect.
STOP_GRACE_SECONDS = 1.0

log = get_logger(__name__)

OpenService = Callable[[], AbstractAsyncContextManager[Service]]


@dataclass(frozen=True)
class ServerOptions:
    """An access option that is not given comes from its variable: `tls_key`, RUNTALLY_TLS_KEY."""

    listen: str
    # Plain HTTP for /livez, /readyz and /metrics. Off when empty.
    status_listen: str = ""
    # For the service's `http_app`, with the same tokens and TLS as `listen`. Off when empty.
    http_listen: str = ""
    # How long work may go on after SIGTERM.
    grace_seconds: float = 20.0
    # A connection is asked to reconnect at this age, and a stream is ended at twice that.
    connection_age_seconds: float = 300.0
    accepted_tokens_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_plaintext: bool = False


def run_server(options: ServerOptions, open_service: OpenService) -> None:
    """Serve until SIGTERM or Ctrl-C. A server that cannot start raises RuntallyError.

    Channels that `open_service` opens use the same certificate and `allow_plaintext`.
    """
    take_secrets()
    for name in ("accepted_tokens_file", "tls_cert", "tls_key", "tls_client_ca", "allow_plaintext"):
        if value := getattr(options, name):
            set_variable(f"RUNTALLY_{name.upper()}", str(value))
    configure_logging(as_json=not sys.stderr.isatty(), level="info")
    capture_library_logs()
    asyncio.run(_run(options, open_service))


def _access(listen: str) -> tuple[Guard | None, grpc.ServerCredentials | None]:
    if is_unix_socket(listen):
        return None, None
    credentials = server_credentials()
    require_tls_off_loopback(listen, tls=bool(credentials))
    return server_guard(), credentials


def require_tls_off_loopback(listen: str, *, tls: bool) -> None:
    if not (tls or TcpAddress.parse(listen).is_loopback or plaintext_allowed()):
        raise InvalidArgument(
            f"{listen} is not loopback, so tokens would cross the network in the clear; "
            "give --tls-cert and --tls-key, or --allow-plaintext"
        )


def _serve_http(service: Service, listen: str, guard: Guard) -> AbstractAsyncContextManager[str]:
    from service_kit.asgi import serve_asgi

    assert service.http_app
    return serve_asgi(service.http_app(guard.check), listen, tls=server_ssl_context())


async def _run(options: ServerOptions, open_service: OpenService) -> None:
    guard, credentials = _access(options.listen)
    if guard:
        # An executor takes runs as it opens, so a port that is in use must show before that.
        TcpAddress.parse(options.listen).bind().close()
    if options.http_listen:
        require_tls_off_loopback(options.http_listen, tls=bool(server_credentials()))
    stop = _stop_on_signal()
    readiness = Readiness()
    async with AsyncExitStack() as stack:
        status = http = None
        if options.status_listen:  # First, so that a long migration is alive but not ready.
            status = stack.enter_context(status_port(options.status_listen, readiness.is_ready))
        service = await stack.enter_async_context(open_service())
        if options.http_listen:
            http_listener = _serve_http(service, options.http_listen, guard or server_guard())
            http = await stack.enter_async_context(http_listener)
        listener = serve(
            [service, *service.companions],
            options.listen,
            guard=guard,
            credentials=credentials,
            readiness=readiness,
            connection_age_seconds=options.connection_age_seconds,
            stop_grace_seconds=STOP_GRACE_SECONDS,
        )
        address = await stack.enter_async_context(listener)
        readiness.started([service])
        name = service.descriptor.name
        log.info(
            "listening",
            service=name,
            address=address,
            status=status,
            http=http,
            tls=bool(credentials),
        )
        await stop.wait()
        readiness.stopping()
        log.info("draining", grace_seconds=options.grace_seconds)
        if service.drain:
            await service.drain(options.grace_seconds)
    log.info("stopped")


def _stop_on_signal() -> asyncio.Event:
    """A first signal sets the event. A second one ends the process at once, like a crash."""
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    numbers = (signal.SIGTERM, signal.SIGINT)

    def on_signal() -> None:
        stop.set()
        for number in numbers:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in numbers:
        loop.add_signal_handler(number, on_signal)
    return stop
