"""One RecordEvents stream to accounting, opened when needed."""

import asyncio
from typing import Any

import grpc

from runtally_api.accounting.v1.accounting_pb2 import (
    DESCRIPTOR,
    VERDICT_DUPLICATE,
    VERDICT_STORED,
    RecordEventsRequest,
    RecordEventsResponse,
)
from service_kit.channels import rpc_errors
from service_kit.errors import Unavailable

_METHOD = f"/{DESCRIPTOR.services_by_name['AccountingService'].full_name}/RecordEvents"
_ANSWER_SECONDS = 60
# A stream stays with one replica, so a new one now and then spreads the load.
_MAX_AGE_SECONDS = 20


def refusals(response: RecordEventsResponse) -> dict[int, str]:
    """Why each refused event was refused, by its position in the request."""
    reasons = {problem.index: problem.message for problem in response.problems}
    return {
        index: reasons.get(index, "it was refused")
        for index, verdict in enumerate(response.verdicts)
        if verdict not in (VERDICT_STORED, VERDICT_DUPLICATE)
    }


class EventStream:
    def __init__(self, channel: grpc.aio.Channel, *, from_executor: bool = False) -> None:
        # No serialiser: the outbox holds requests as bytes.
        self._open: Any = channel.stream_stream(
            _METHOD, response_deserializer=RecordEventsResponse.FromString
        )
        # Protobuf reads two messages that are joined as one with the fields of both.
        self._prefix = RecordEventsRequest(from_executor=from_executor).SerializeToString()
        self._call: Any = None
        self._opened_at = 0.0

    async def send(self, request: bytes) -> RecordEventsResponse:
        """Returns the acknowledgement, or raises a RuntallyError."""
        now = asyncio.get_running_loop().time()
        if now - self._opened_at > _MAX_AGE_SECONDS:
            await self.aclose()
        if self._call is not None:
            try:
                return await self._exchange(request)
            except Unavailable:
                pass  # A replica may end a stream at any time; only a new one tells if it is down.
        self._call, self._opened_at = self._open(), now
        return await self._exchange(request)

    async def aclose(self) -> None:
        call, self._call = self._call, None
        if call is not None and not call.done():
            await call.done_writing()

    async def _exchange(self, request: bytes) -> RecordEventsResponse:
        call, self._call = self._call, None
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                with rpc_errors():
                    try:
                        await call.write(self._prefix + request)
                    except (asyncio.InvalidStateError, grpc.RpcError):
                        await call.code()  # The read gives the reason why the stream ended.
                    response = await call.read()
        except TimeoutError:
            call.cancel()
            raise Unavailable(f"no acknowledgement in {_ANSWER_SECONDS} s") from None
        if not isinstance(response, RecordEventsResponse):
            raise Unavailable("the event stream ended early")
        self._call = call
        return response
