"""Putting events on the wire, for senders other than the executor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from executor_service.delivery.events import leading_chunks, write_end
from executor_service.delivery.stream import refusals
from executor_service.graph.outcomes import Completed
from runtally_api.accounting.v1.accounting_pb2 import (
    RecordEventsRequest,
)
from runtally_api.accounting.v1.events_pb2 import Event, OutputChunk
from service_kit.channels import rpc_errors
from service_kit.errors import Unavailable

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub

# A batch ends once it has passed either. With one more event it is still far below 4 MiB.
BATCH_EVENTS = 1000
BATCH_BYTES = 2**20
_TIMEOUT_SECONDS = 60


def completion(event: Event, output: str, *, structured: bool = False) -> list[Event]:
    """Makes `event` a node_completed, and puts before it the chunks that a large output needs."""
    chunks = [Event(output_chunk=OutputChunk(text=text)) for text in leading_chunks(output)]
    for chunk in chunks:
        chunk.MergeFrom(event)
    write_end(event, Completed(output, structured), sent=True)
    return [*chunks, event]


async def send(accounting: AccountingServiceAsyncStub, batch: Sequence[Event]) -> list[str]:
    """Returns once the batch is stored, with the reason for each event that was refused."""
    request = RecordEventsRequest(events=batch)
    with rpc_errors():
        stream = accounting.RecordEvents(iter([request]), timeout=_TIMEOUT_SECONDS)
        responses = [response async for response in stream]
    if not responses:
        raise Unavailable("accounting ended the stream without acknowledging the events")
    return list(refusals(responses[0]).values())
