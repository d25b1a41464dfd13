"""Making one streamed request, the same way for both API libraries."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager
from functools import cache
from ssl import SSLContext
from typing import Any, Protocol

import httpx2

from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Attempt
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.news import News, Short, publish
from executor_service.providers.plain.errors import failure_from_error
from executor_service.providers.request import Json, Reply

# Silence is for the node's `idle_timeout` to judge.
TIMEOUT = httpx2.Timeout(None, connect=30)

_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout)


class Reader(Protocol):
    def read(self, frame: Json, now: float) -> list[News]: ...

    def end(self) -> tuple[list[News], Reply | Failed]:
        """The stream has ended in an orderly way."""


async def client_options(attempt: Attempt) -> dict[str, Any]:
    """Options for an HTTP client that asks the attempt again just before the body goes out."""

    async def on_step(name: str, _details: object) -> None:
        # Connecting takes time, in which the attempt may have been stopped.
        if name.endswith(".send_request_body.started"):
            attempt.mark_sent()

    async def on_request(request: httpx2.Request) -> None:
        request.extensions["trace"] = on_step

    verify = await asyncio.to_thread(_tls_context)
    return {"verify": verify, "event_hooks": {"request": [on_request]}}


@cache
def _tls_context() -> SSLContext:
    """Shared, since loading the certificates for each call costs time and scatters the heap."""
    return httpx2.create_ssl_context()


async def exchange(
    provider: str,
    opening: Coroutine[Any, Any, AbstractAsyncContextManager[AsyncIterator[Any]]],
    library_error: type[Exception],
    reader: Reader,
    attempt: Attempt,
) -> Reply | Failed:
    """`opening` must give plain JSON: the libraries' own types turn a bad count into a number."""
    if attempt.stopped:
        # A stopped call has a moment to finish its stream, but must not begin a request in it.
        opening.close()
        raise asyncio.CancelledError
    attempt.mark_sent()
    accepted = understood = False
    try:
        async with await opening as frames:
            accepted = True
            async for frame in frames:
                if not (understood := _take(frame, reader, attempt)):
                    break
    except (library_error, httpx2.HTTPError, ValueError) as error:
        status = getattr(error, "status_code", None)
        if accepted or not (status or isinstance(error.__cause__, _NEVER_CONNECTED)):
            publish(attempt, [Short("the response broke off")])
        body = getattr(error, "body", None)
        if accepted and body:
            return failure_from_error(provider, None, {}, body, time.time())
        if status:
            headers = getattr(getattr(error, "response", None), "headers", {})
            return failure_from_error(provider, status, headers, body, time.time())
        return failures.disconnected(provider, str(error.__cause__ or error) or repr(error))
    if not understood:
        publish(attempt, [Short("the response could not be read")])
        return failures.failed(
            provider,
            FailureKind.BAD_REPLY,
            "the answer is not this API's stream of events; "
            "check the base URL, and that the server can stream",
        )
    news, reply = reader.end()
    publish(attempt, news)
    return reply


def _take(frame: Json, reader: Reader, attempt: Attempt) -> bool:
    """False if the frame, or a field of it, is not of the API's type."""
    try:
        publish(attempt, reader.read(frame, time.time()))
    except (AttributeError, TypeError):
        return False
    return True
