"""Serves an ASGI application, such as Starlette's, on the running event loop."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from service_kit.addresses import TcpAddress


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the host program's to handle."""
        yield


@asynccontextmanager
async def serve_asgi(
    app: ASGIApp, address: str, *, tls: ssl.SSLContext | None = None, stop_grace_seconds: int = 1
) -> AsyncIterator[str]:
    """Serve for the length of the block, and give the address that was bound."""
    tcp = TcpAddress.parse(address)
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        # Its warnings are about malformed requests, which anyone could fill the log with.
        log_level=logging.ERROR,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ssl_context_factory=(lambda _config, _default: tls) if tls else None,
        timeout_graceful_shutdown=stop_grace_seconds,
    )
    config.load()
    server = _Server(config)
    with tcp.bind() as listener:
        listener.listen(config.backlog)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield str(TcpAddress(tcp.host, listener.getsockname()[1]))
        finally:
            server.should_exit = True
            await serving
