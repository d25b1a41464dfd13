"""ListEvents."""

from collections.abc import Iterator

from sqlalchemy import Connection

from accounting_service.ledger.entries import MAX_NOTES, blank_output, left_out
from accounting_service.ledger.names import check_run_id
from accounting_service.ledger.nodes import Position
from accounting_service.ledger.periods import to_timestamp
from accounting_service.store import events
from runtally_api.accounting.v1 import accounting_pb2 as pb
from service_kit.paging import decode_page_token, fill_page, page_size


def list_events(connection: Connection, request: pb.ListEventsRequest) -> pb.ListEventsResponse:
    run_id = check_run_id(request.run_id)
    after = decode_page_token(request.page_token, int, int)
    after = after or (request.after_invocation, request.after_sequence)

    def stored_events() -> Iterator[tuple[Position, pb.StoredEvent]]:
        for event, entry in events.after(connection, run_id, after):
            if entry.absurd_time or not event.HasField("time"):
                event.time.CopyFrom(to_timestamp(entry.time))
            if request.omit_outputs:
                blank_output(event)
            stored = pb.StoredEvent(event=event, left_out=left_out(entry)[:MAX_NOTES])
            yield (entry.invocation, entry.sequence), stored

    response = pb.ListEventsResponse()
    size = page_size(request.page_size, default=1000, maximum=10_000)
    response.next_page_token = fill_page(response.events, stored_events(), size)
    return response
