"""Turns a `Service` into gRPC handlers: access first, then the method, its errors and timing."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from service_kit.callers import Caller, Grant
from service_kit.errors import InvalidArgument, RuntallyError, Unavailable
from service_kit.logs import get_logger
from service_kit.metrics import Counter, Histogram
from service_kit.service import Service
from service_kit.statuses import abort, from_rpc_error

if TYPE_CHECKING:
    from service_kit.tokens import Guard

RPCS = Counter("runtally_rpcs_total", "RPCs that have ended.", ["method", "status"])
RPC_SECONDS = Histogram("runtally_rpc_seconds", "Time taken by unary RPCs.", ["method"])

UNWIND_SECONDS = 5.0

log = get_logger(__name__)

_HANDLER_KINDS: dict[tuple[bool, bool], Any] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


class Router(grpc.GenericRpcHandler):
    """Finds a call's handler. A caller without access is refused before its message is read."""

    def __init__(
        self,
        services: Sequence[Service],
        guard: "Guard | None",
        stream_seconds: float | None = None,
    ) -> None:
        self._guard = guard
        self._calls: set[asyncio.Task[Any]] = set()
        self._routes = {
            f"/{service.descriptor.full_name}/{method.name}": (
                method.name,
                service.roles[method.name],
                _handler(method, service, stream_seconds),
            )
            for service in services
            for method in service.descriptor.methods
        }

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        if call := asyncio.current_task():
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
        route = self._routes.get(handler_call_details.method)
        if route is None:
            return None
        name, roles, handler_for = route
        headers: dict[str, Any] = dict(handler_call_details.invocation_metadata or ())
        if not self._guard:
            return handler_for(Caller.of(Grant(), headers))
        try:
            return handler_for(self._guard.check(headers, roles))
        except RuntallyError as error:
            return _refusal(name, error)

    async def wait_for_calls(self) -> None:
        """A server's `stop` returns before the calls that it cancelled have unwound."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=UNWIND_SECONDS)


def _refusal(name: str, error: RuntallyError) -> Any:
    async def refuse(_requests: object, context: Any) -> None:
        async with _outcome(name, context):
            raise error

    return grpc.stream_stream_rpc_method_handler(refuse)


def _handler(
    method: MethodDescriptor, service: Service, stream_seconds: float | None
) -> Callable[[Caller], Any]:
    """Gives the method's handler for one caller."""
    name = method.name
    implementation = getattr(service.servicer, name)
    request_type = GetMessageClass(method.input_type)

    def parse(raw: bytes) -> Any:
        try:
            return raw if service.raw_requests else request_type.FromString(raw)
        except DecodeError as error:
            raise InvalidArgument(f"the request is not a {method.input_type.name}") from error

    async def parse_each(stream: AsyncIterator[bytes]) -> AsyncIterator[Any]:
        async for raw in stream:
            yield parse(raw)

    read = parse_each if method.client_streaming else parse

    async def answer_once(caller: Caller, request: Any, context: Any) -> Any:
        started = time.perf_counter()
        async with _outcome(name, context):
            try:
                return await implementation(read(request), caller)
            finally:
                RPC_SECONDS.observe(time.perf_counter() - started, method=name)

    async def answer_with_stream(caller: Caller, request: Any, context: Any) -> None:
        # Closing the generator runs its clean-up as soon as the caller goes away.
        async with (
            _outcome(name, context),
            _ended_after(stream_seconds),
            aclosing(implementation(read(request), caller)) as responses,
        ):
            async for response in responses:
                await context.write(response)

    kind = _HANDLER_KINDS[method.client_streaming, method.server_streaming]
    answer = answer_with_stream if method.server_streaming else answer_once
    serialize = GetMessageClass(method.output_type).SerializeToString
    return lambda caller: kind(partial(answer, caller), response_serializer=serialize)


@asynccontextmanager
async def _ended_after(seconds: float | None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds) as limit:
            yield
    except TimeoutError:
        if limit.expired():
            raise Unavailable("the stream has reached its age; open another") from None
        raise


@asynccontextmanager
async def _outcome(name: str, context: Any) -> AsyncIterator[None]:
    """Count how the block ended, and turn its exception into the call's status."""
    try:
        yield
    except (asyncio.CancelledError, grpc.aio.InternalError) as caught:
        RPCS.inc(method=name, status="CANCELLED")
        call = asyncio.current_task()
        if isinstance(caught, asyncio.CancelledError) and call and not call.cancelling():
            # What the method waited for was cancelled. gRPC would leave the caller waiting.
            await abort(context, Unavailable(f"{name} was interrupted; try again"))
        # gRPC raises InternalError on a write to a caller that has gone.
        raise asyncio.CancelledError from None
    except grpc.aio.AbortError:
        raise
    except Exception as caught:
        error = explain(name, caught)
        RPCS.inc(method=name, status=error.status)
        await abort(context, error)
    else:
        RPCS.inc(method=name, status="OK")


def explain(name: str, error: Exception) -> RuntallyError:
    """What to tell the caller of a method that raised this."""
    if isinstance(error, RuntallyError):
        return error
    if isinstance(error, grpc.RpcError):
        return from_rpc_error(error)
    log.exception("rpc_failed", method=name)
    return RuntallyError(f"{name} failed unexpectedly; the server's log has the cause")
