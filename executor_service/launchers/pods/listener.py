"""The port on which pods attach to their executor. It serves nothing else."""

import hashlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc

from executor_service.launchers.pods.link import METHOD, SERVICE, Stream
from service_kit.addresses import TcpAddress
from service_kit.daemon import require_tls_off_loopback
from service_kit.errors import Unauthenticated
from service_kit.grpc_setup import forget_grpc_settings
from service_kit.serving import TCP_OPTIONS, add_port
from service_kit.statuses import abort
from service_kit.tls import server_credentials

OnAttach = Callable[[Stream], Awaitable[None]]


class Listener:
    def __init__(self) -> None:
        # Where pods find it.
        self.address = ""
        # By the digest of each token that is not yet spent.
        self._expected: dict[bytes, OnAttach] = {}

    @contextmanager
    def expecting(self, on_attach: OnAttach) -> Iterator[str]:
        """Gives a token that is good for one stream. So it is spent before any node can read it."""
        token = secrets.token_urlsafe(32)
        self._expected[digest := _digest(f"Bearer {token}")] = on_attach
        try:
            yield token
        finally:
            self._expected.pop(digest, None)

    @asynccontextmanager
    async def serving(self, listen: str) -> AsyncIterator[None]:
        """A pod has only its token, so it is asked for no certificate."""
        tcp, credentials = TcpAddress.parse(listen), server_credentials(may_be_mutual=False)
        require_tls_off_loopback(listen, tls=bool(credentials))
        methods: dict[str, Any] = {METHOD: grpc.stream_stream_rpc_method_handler(self._attach)}
        handler = grpc.method_handlers_generic_handler(SERVICE, methods)
        server = grpc.aio.server(handlers=[handler], options=TCP_OPTIONS)
        forget_grpc_settings()
        self.address = str(TcpAddress(tcp.host, add_port(server, str(tcp), credentials)))
        await server.start()
        try:
            yield
        finally:
            await server.stop(1)

    async def _attach(self, _requests: object, context: Any) -> None:
        offered = dict(context.invocation_metadata()).get("authorization", "")
        if on_attach := self._expected.pop(_digest(offered), None):
            await on_attach(context)
        else:
            await abort(context, Unauthenticated("no run waits for a pod with this token"))


def _digest(authorization: str) -> bytes:
    return hashlib.sha256(authorization.encode()).digest()
