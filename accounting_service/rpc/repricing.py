"""Reprice and ListRepricings."""

from uuid import uuid4

from sqlalchemy import Connection

from accounting_service.ledger.names import tidy_name
from accounting_service.ledger.periods import QUARTER, quarters_between, to_timestamp, zone_named
from accounting_service.ledger.reports import Report
from accounting_service.ledger.repricing import Changes, merge, to_messages
from accounting_service.prices.book import PriceBook
from accounting_service.store import corrections, runs
from runtally_api.accounting.v1 import spend_pb2 as pb
from service_kit.database import Database
from service_kit.errors import InvalidArgument
from service_kit.paging import decode_page_token, fill_page, page_size

RUNS_PER_COMMIT = 100
MAX_REASON_LENGTH = 4096


async def reprice(
    database: Database, request: pb.RepriceRequest, prices: PriceBook, now: int
) -> pb.Repricing:
    """A few runs at a time, so that events keep flowing. Each commit updates the record too."""
    if len(request.reason) > MAX_REASON_LENGTH:
        raise InvalidArgument(f"reason is longer than {MAX_REASON_LENGTH} characters")
    window = quarters_between(request.since, request.until, zone_named(request.time_zone))
    request.model = model = tidy_name(request.model)
    repricing_id = uuid4().hex

    def selects(report: Report) -> bool:
        return report.time // QUARTER in window and model in ("", report.model)

    def record_of(changes: Changes) -> pb.Repricing:
        return pb.Repricing(time=to_timestamp(now), request=request, changes=to_messages(changes))

    def reprice_runs(connection: Connection, run_ids: set[str], so_far: Changes) -> Changes:
        with connection.begin_nested() as savepoint:
            changes = corrections.reprice(connection, run_ids, selects, prices)
            merge(changes, so_far)
            if request.dry_run:
                savepoint.rollback()
            elif changes:
                corrections.save_repricing(connection, now, repricing_id, record_of(changes))
        return changes

    changes: Changes = {}
    last = ""
    while run_ids := await database.read(runs.ids_after, last, RUNS_PER_COMMIT):
        if stale := await database.read(corrections.runs_to_reprice, run_ids, selects, prices):
            changes = await database.write(reprice_runs, stale, changes)
        last = run_ids[-1]
    return record_of(changes)


def list_repricings(
    connection: Connection, request: pb.ListRepricingsRequest
) -> pb.ListRepricingsResponse:
    size = page_size(request.page_size, default=100, maximum=1000)
    before = decode_page_token(request.page_token, int, str)
    items = (
        ((time, repricing_id), pb.Repricing.FromString(body))
        for time, repricing_id, body in corrections.repricings_before(connection, before, size + 1)
    )
    response = pb.ListRepricingsResponse()
    response.next_page_token = fill_page(response.repricings, items, size)
    return response
