"""Plain HTTP for kubelet and Prometheus: /livez, /readyz and /metrics."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from service_kit import metrics
from service_kit.addresses import TcpAddress
from service_kit.errors import RuntallyError
from service_kit.logs import get_logger

# A probe is answered by the event loop, so a server whose loop is stuck fails it.
PROBE_TIMEOUT_SECONDS = 4.0

log = get_logger(__name__)


@contextmanager
def status_port(address: str, is_ready: Callable[[], Awaitable[bool]]) -> Iterator[str]:
    """Serve for the length of the block, and give the address that was bound."""
    loop = asyncio.get_running_loop()
    tcp = TcpAddress.parse(address)

    async def probe(path: str) -> bool:
        return path == "/livez" or await is_ready()

    def answer(path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            # The other metrics matter most when the database or the event loop does not answer.
            refresh = asyncio.run_coroutine_threadsafe(metrics.refresh(), loop)
            with suppress(TimeoutError, RuntallyError):
                refresh.result(PROBE_TIMEOUT_SECONDS)
            refresh.cancel()
            return HTTPStatus.OK, metrics.exposition()
        if path not in {"/livez", "/readyz"}:
            return HTTPStatus.NOT_FOUND, b"try /livez, /readyz or /metrics\n"
        try:
            if asyncio.run_coroutine_threadsafe(probe(path), loop).result(PROBE_TIMEOUT_SECONDS):
                return HTTPStatus.OK, b"ok\n"
        except TimeoutError:
            return HTTPStatus.SERVICE_UNAVAILABLE, b"the event loop is stuck\n"
        return HTTPStatus.SERVICE_UNAVAILABLE, b"not ready; the log says why\n"

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingTCPServer):
        daemon_threads = True

        def server_bind(self) -> None:
            self.socket.close()
            self.socket = tcp.bind()

        def handle_error(self, request: object, client_address: object) -> None:
            log.debug("status_request_failed", exc_info=True)

    with Server((tcp.host, tcp.port), Handler) as server:
        metrics.enable()
        threading.Thread(target=server.serve_forever, name="status", daemon=True).start()
        try:
            yield str(TcpAddress(tcp.host, server.socket.getsockname()[1]))
        finally:
            server.shutdown()
