"""Reprice and VoidRun, and the lists of both."""

from uuid import uuid4

from sqlalchemy import Connection

from accounting_service.ledger.names import tidy_name
from accounting_service.ledger.periods import QUARTER, quarters_between, to_timestamp, zone_named
from accounting_service.ledger.reports import Report
from accounting_service.ledger.repricing import Changes, merge, to_messages
from accounting_service.ledger.runs import usage_of
from accounting_service.ledger.sums import to_totals
from accounting_service.prices.book import PriceBook
from accounting_service.rpc import actions
from accounting_service.rpc.actions import list_records
from accounting_service.rpc.totals import find_tree
from accounting_service.store import books, corrections, runs
from accounting_service.store.tables import repricings, voidings
from runtally_api.accounting.v1 import spend_pb2 as pb
from service_kit.callers import Caller
from service_kit.database import Database
from service_kit.errors import FailedPrecondition, InvalidArgument

RUNS_PER_COMMIT = 100
MAX_REASON_LENGTH = 4096


async def reprice(
    database: Database, request: pb.RepriceRequest, prices: PriceBook, caller: Caller, now: int
) -> pb.Repricing:
    """A few runs at a time, so that events keep flowing. Each commit updates the record too."""
    _check_reason(request.reason)
    window = quarters_between(request.since, request.until, zone_named(request.time_zone), now)
    request.model = model = tidy_name(request.model)
    repricing_id = uuid4().hex

    def selects(report: Report) -> bool:
        in_scope = report.time // QUARTER in window and model in ("", report.model)
        return in_scope and not report.voided

    def record_of(changes: Changes) -> pb.Repricing:
        return pb.Repricing(time=to_timestamp(now), request=request, changes=to_messages(changes))

    def record_action(connection: Connection) -> None:
        actions.record(connection, caller, now, "reprice", request.reason)

    def reprice_runs(connection: Connection, run_ids: set[str], so_far: Changes) -> Changes:
        changes = corrections.reprice(connection, run_ids, selects, prices)
        merge(changes, so_far)
        if request.dry_run:
            connection.rollback()
        elif changes:
            if not so_far:
                record_action(connection)
            corrections.save_record(connection, repricings, now, repricing_id, record_of(changes))
        return changes

    changes: Changes = {}
    last = ""
    while run_ids := await database.read(runs.ids_after, last, RUNS_PER_COMMIT):
        if stale := await database.read(corrections.runs_to_reprice, run_ids, selects, prices):
            changes = await database.write(reprice_runs, stale, changes)
        last = run_ids[-1]
    if not (changes or request.dry_run):
        await database.write(record_action)
    return record_of(changes)


def void_run(
    connection: Connection, request: pb.VoidRunRequest, caller: Caller, now: int
) -> pb.Voiding:
    if not request.reason.strip():
        raise InvalidArgument("give a reason, which is kept with the record")
    _check_reason(request.reason)
    books.lock(connection)
    tree = find_tree(connection, request.run_id)
    if not corrections.void(connection, tree):
        raise FailedPrecondition(f"run {request.run_id} has no usage that is not void already")
    record = pb.Voiding(
        time=to_timestamp(now),
        run_id=request.run_id,
        reason=request.reason,
        usage=to_totals(usage_of(tree.values())),
    )
    corrections.save_record(connection, voidings, now, uuid4().hex, record)
    actions.record(connection, caller, now, "void", request.reason, request.run_id)
    return record


def _check_reason(reason: str) -> None:
    if len(reason) > MAX_REASON_LENGTH:
        raise InvalidArgument(f"reason is longer than {MAX_REASON_LENGTH} characters")


def list_repricings(
    connection: Connection, request: pb.ListRepricingsRequest
) -> pb.ListRepricingsResponse:
    response = pb.ListRepricingsResponse()
    page = response.repricings
    response.next_page_token = list_records(connection, repricings, request, pb.Repricing, page)
    return response


def list_voidings(
    connection: Connection, request: pb.ListVoidingsRequest
) -> pb.ListVoidingsResponse:
    response = pb.ListVoidingsResponse()
    page = response.voidings
    response.next_page_token = list_records(connection, voidings, request, pb.Voiding, page)
    return response
