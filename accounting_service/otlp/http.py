"""OTLP over HTTP. Senders try again after 503, and drop a request after any other failure."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus

import grpc
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import status_pb2
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from accounting_service.otlp.limits import MAX_REQUEST_BYTES, check_size
from accounting_service.otlp.receiver import Receiver, Signal
from service_kit.callers import MAY_RECORD
from service_kit.errors import InvalidArgument, RuntallyError, Unavailable
from service_kit.handlers import RPCS, explain
from service_kit.service import CheckAccess

JSON, PROTOBUF = "application/json", "application/x-protobuf"
# The bodies of all requests in progress, together.
MAX_HELD_BYTES = 3 * MAX_REQUEST_BYTES
BODY_TIMEOUT_SECONDS = 60

_HTTP_STATUSES = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "PERMISSION_DENIED": HTTPStatus.FORBIDDEN,
    "RESOURCE_EXHAUSTED": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
}
_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


class _UnsupportedMediaType(InvalidArgument):
    pass


def http_app(receiver: Receiver, check_access: CheckAccess) -> Starlette:
    endpoint = _Endpoint(receiver, check_access)
    return Starlette(
        routes=[
            Route(f"/v1/{name}", partial(endpoint.answer, signal), methods=["POST"])
            for name, signal in receiver.signals.items()
        ]
    )


class _Endpoint:
    def __init__(self, receiver: Receiver, check_access: CheckAccess) -> None:
        self._receiver = receiver
        self._check_access = check_access
        self._held_bytes = 0

    async def answer(self, signal: Signal, request: Request) -> Response:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        try:
            exported = await self._export(signal, request, media_type)
        except Exception as caught:
            error = explain("Export", caught)
            RPCS.inc(method="Export", status=error.status)
            code = grpc.StatusCode[error.status].value[0]
            refusal = status_pb2.Status(code=code, message=str(error))
            return _response(refusal, media_type, _http_status(error))
        RPCS.inc(method="Export", status="OK")
        return _response(exported, media_type, HTTPStatus.OK)

    async def _export(self, signal: Signal, request: Request, media_type: str) -> Message:
        caller = self._check_access(request.headers, MAY_RECORD)
        if media_type not in (JSON, PROTOBUF):
            raise _UnsupportedMediaType(f"Content-Type must be {PROTOBUF} or {JSON}")
        encoding = request.headers.get("content-encoding", "").lower()
        if encoding not in ("", "identity", "gzip"):
            raise _UnsupportedMediaType("Content-Encoding must be gzip, or left out")
        check_size(int(request.headers.get("content-length", 0)))
        async with self._body_of(request) as body:
            return await self._receiver.export(
                signal, body, caller, is_json=media_type == JSON, gzipped=encoding == "gzip"
            )

    @asynccontextmanager
    async def _body_of(self, request: Request) -> AsyncIterator[bytes]:
        buffer = io.BytesIO()
        try:
            try:
                async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                    async for chunk in request.stream():
                        self._held_bytes += buffer.write(chunk)
                        check_size(buffer.tell())
                        if self._held_bytes > MAX_HELD_BYTES:
                            raise Unavailable("too many large requests are in progress")
            except (TimeoutError, ClientDisconnect) as error:
                raise Unavailable("the request's body did not arrive whole") from error
            yield buffer.getvalue()
        finally:
            self._held_bytes -= buffer.tell()


def _http_status(error: RuntallyError) -> HTTPStatus:
    if isinstance(error, _UnsupportedMediaType):
        return HTTPStatus.UNSUPPORTED_MEDIA_TYPE
    return _HTTP_STATUSES.get(error.status, HTTPStatus.INTERNAL_SERVER_ERROR)


def _response(message: Message, media_type: str, status: HTTPStatus) -> Response:
    if media_type == JSON:
        return Response(MessageToJson(message, indent=None), status, _HEADERS.get(status), JSON)
    return Response(message.SerializeToString(), status, _HEADERS.get(status), PROTOBUF)
