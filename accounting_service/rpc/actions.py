"""The record of who changed a budget or corrected the ledger, and the lists of such records."""

from typing import Any
from uuid import uuid4

from sqlalchemy import Connection, Table

from accounting_service.ledger.names import MAX_RUN_ID_BYTES, check_id
from accounting_service.ledger.periods import to_timestamp
from accounting_service.store import corrections
from accounting_service.store.tables import actions
from runtally_api.accounting.v1 import actions_pb2 as pb
from service_kit import bulk
from service_kit.callers import Caller
from service_kit.paging import decode_page_token, fill_page, page_size


def record(
    connection: Connection, caller: Caller, now: int, kind: str, detail: str, run_id: str = ""
) -> None:
    """Call it in the transaction that makes the change."""
    action = pb.Action(
        time=to_timestamp(now),
        kind=kind,
        user=caller.user,
        team=caller.team,
        run_id=run_id,
        detail=detail,
    )
    row = (now, uuid4().hex, action.SerializeToString(), action.user, run_id)
    bulk.write_rows(connection, actions, [row], "fail")


def list_actions(connection: Connection, request: pb.ListActionsRequest) -> pb.ListActionsResponse:
    wanted = {
        name: check_id(name, value, 10 * MAX_RUN_ID_BYTES)
        for name, value in (("run_id", request.run_id), ("user_name", request.user))
        if value
    }
    response = pb.ListActionsResponse()
    page = response.actions
    response.next_page_token = list_records(connection, actions, request, pb.Action, page, **wanted)
    return response


def list_records(
    connection: Connection, table: Table, request: Any, message: Any, page: Any, **wanted: str
) -> str:
    """Fills the page, newest first, and returns the next page's token."""
    size = page_size(request.page_size, default=100, maximum=1000)
    before = decode_page_token(request.page_token, int, str)
    rows = corrections.records_before(connection, table, before, size + 1, wanted)
    return fill_page(
        page, (((row.time, row.id), message.FromString(row.body)) for row in rows), size
    )
