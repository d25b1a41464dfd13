"""Notices that accounting has lost events, as after a restore from a backup, and tells it which.

Each acknowledgement leaves a receipt, which is checked once. The newest are kept and checked again
and again, since any restore that loses older events loses those too.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from msgspec.structs import asdict
from sqlalchemy import Connection, Row, select, tuple_

from executor_service.delivery.events import invocation_started
from executor_service.delivery.shipper import Shipper
from executor_service.store import runs
from executor_service.store.outbox import APPEND, EventBatch
from executor_service.store.tables import receipts, shipped
from runtally_api.accounting.v1.accounting_pb2 import FindLostEventsRequest
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.accounting.v1.events_pb2 import Event, EventLost
from service_kit.channels import rpc_errors
from service_kit.database import Database
from service_kit.errors import RuntallyError
from service_kit.logs import get_logger
from service_kit.statements import deleting

log = get_logger(__name__)

# An event's run, invocation and sequence.
Identity = tuple[str, int, int]

_CHECK_SECONDS = 3.0
_ANSWER_SECONDS = 5.0
_RECEIPTS_KEPT = 20
_AT_ONCE = 1000
_RECEIPTS = select(*receipts.primary_key).order_by(receipts.c.acknowledged_at.desc())
_FORGET = deleting(receipts)


class LossCheck:
    def __init__(self, database: Database, accounting: grpc.aio.Channel, shipper: Shipper) -> None:
        self._database = database
        self._stub = AccountingServiceStub(accounting)
        self._shipper = shipper

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            # An outage is reported by those who wait for it, and the receipts keep.
            with suppress(RuntallyError):
                await self.check()

    async def check(self) -> None:
        rows = await self._database.read(lambda connection: connection.execute(_RECEIPTS).all())
        newest_first = [(row.run_id, row.invocation, row.sequence) for row in rows]
        if lost := await self._lost_among(newest_first):
            await self._mark_all_losses()
        if done := sorted({*lost, *newest_first[_RECEIPTS_KEPT:]}):
            keys = [dict(zip(receipts.primary_key.c.keys(), each, strict=True)) for each in done]
            await self._database.commit([_FORGET.of(keys)])

    async def _mark_all_losses(self) -> None:
        """Asks about the first and last event of every invocation that was ever shipped."""
        after, marked = ("", 0), 0
        while page := await self._database.read(_shipped_after, after):
            written_at = {
                (row.run_id, row.invocation, sequence): row.written_at
                for row in page
                for sequence in (1, row.last_sequence)
            }
            lost = {each: written_at[each] for each in await self._lost_among(list(written_at))}
            batches = await self._database.read(_replacements, lost)
            rows = [dict(asdict(batch), needs_run=False) for batch in batches]
            await self._database.commit([APPEND.of(rows)])
            for batch in batches:
                self._shipper.push(batch)
            after = page[-1].run_id, page[-1].invocation
            marked += len({run_id for run_id, _, _ in lost})
        log.warning("accounting_lost_events", runs=marked, effect="their totals are lower bounds")

    async def _lost_among(self, events: Sequence[Identity]) -> list[Identity]:
        lost = []
        for start in range(0, len(events), _AT_ONCE):
            request = FindLostEventsRequest()
            for run_id, number, sequence in events[start : start + _AT_ONCE]:
                request.acknowledged.add(run_id=run_id, invocation=number, last_sequence=sequence)
            with rpc_errors():
                answer = await self._stub.FindLostEvents(request, timeout=_ANSWER_SECONDS)
            lost += [(each.run_id, each.invocation, each.last_sequence) for each in answer.lost]
        return lost


def _shipped_after(connection: Connection, after: tuple[str, int]) -> Sequence[Row[Any]]:
    query = select(shipped).where(tuple_(*shipped.primary_key) > after)
    return connection.execute(query.order_by(*shipped.primary_key).limit(_AT_ONCE)).all()


def _replacements(connection: Connection, lost: dict[Identity, float | None]) -> list[EventBatch]:
    """Every executor makes the same ones, so that they cannot conflict."""
    batches = []
    for (run_id, invocation, sequence), written_at in lost.items():
        if run := runs.get(connection, run_id):
            # A first event is made again: it says whose workflow and labels the loss falls under.
            event = Event(run_id=run_id, event_lost=EventLost())
            if sequence == 1:
                event = invocation_started(run)
                event.invocation_started.cause = "lost"
            event.invocation, event.sequence = invocation, sequence
            at = run.created_at if invocation == sequence == 1 else written_at or run.updated_at
            event.time.FromNanoseconds(int(at * 1e9))
            batches.append(EventBatch.of([event]))
    return batches
