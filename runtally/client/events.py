"""Sends events to accounting, for senders other than the executor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from executor_service.delivery.stream import refusals
from runtally_api.accounting.v1.accounting_pb2 import RecordEventsRequest, RecordEventsResponse
from service_kit.channels import rpc_errors
from service_kit.errors import Unavailable

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub
    from runtally_api.accounting.v1.events_pb2 import Event

# A batch ends once it has passed either. With one more event it is still far below 4 MiB.
BATCH_EVENTS = 1000
BATCH_BYTES = 2**20
_TIMEOUT_SECONDS = 120


async def record(
    accounting: AccountingServiceAsyncStub, request: RecordEventsRequest
) -> RecordEventsResponse:
    """Returns once the events are stored."""
    with rpc_errors():
        stream = accounting.RecordEvents(iter([request]), timeout=_TIMEOUT_SECONDS)
        responses = [response async for response in stream]
    if not responses:
        raise Unavailable("accounting ended the stream without acknowledging the events")
    return responses[0]


async def send(accounting: AccountingServiceAsyncStub, batch: Sequence[Event]) -> list[str]:
    """Gives the reason for each event that was refused."""
    return list(refusals(await record(accounting, RecordEventsRequest(events=batch))).values())
