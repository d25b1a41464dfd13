"""Brings a ledger up to date with one folder of logs."""

from __future__ import annotations

import asyncio
import os
import random
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from executor_service.delivery.stream import refusals
from runtally.client.events import record
from runtally.importers.sessions.batches import Batch, Work, read_batches
from runtally.importers.sessions.cursors import Busy, Cursors
from runtally.importers.sessions.files import Agent, as_text, find_sessions
from runtally_api.accounting.v1.accounting_pb2 import (
    VERDICT_DUPLICATE,
    RecordEventsRequest,
)
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.errors import FailedPrecondition

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub

T = TypeVar("T")

_POLL_SECONDS = 0.1


@dataclass
class Imported:
    sessions: int = 0
    changed_sessions: int = 0
    new_bytes: int = 0
    read_bytes: int = 0
    # What could not be read, and what the ledger refused.
    problems: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    # Another import of the folder has to finish first.
    waiting: bool = False


Progress = Callable[[Imported], None]


async def send_new_usage(
    accounting: AccountingServiceAsyncStub,
    agent: Agent,
    folder: Path,
    cursors_file: Path,
    on_progress: Progress,
) -> Imported:
    sender = _Sender(accounting, on_progress)
    try:
        await sender.send_folder(agent, folder, cursors_file)
    except sqlite3.Error as error:
        raise FailedPrecondition(
            f"cannot use {cursors_file}: {error}; it only saves time, and can be deleted"
        ) from error
    return sender.result


class _Sender:
    """A ledger may be restored from a backup, or replaced, behind the cursors' back.

    So each request closes a gap with a random id, which changes no total. Sent again, the last such
    event, the receipt, is a duplicate only to a ledger that still has what came before it.
    """

    def __init__(self, accounting: AccountingServiceAsyncStub, on_progress: Progress) -> None:
        self._accounting = accounting
        self._on_progress = on_progress
        self._refused: set[bytes] = set()
        self._thread = ThreadPoolExecutor(1)
        self.result = Imported()

    async def _in_turn(self, work: Callable[..., T], *arguments: object) -> T:
        """On the cursors' one thread, where even after a cancellation no two calls overlap."""
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    async def send_folder(self, agent: Agent, folder: Path, cursors_file: Path) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(self._thread.shutdown, wait=False)
            cursors = await self._wait_for_cursors(cursors_file)
            stack.push_async_callback(self._in_turn, cursors.close)
            await self._send_changes(agent, folder, cursors)

    async def _wait_for_cursors(self, cursors_file: Path) -> Cursors:
        while True:
            try:
                return await self._in_turn(Cursors, cursors_file)
            except Busy:
                self._on_progress(Imported(waiting=True))
                # Two that try at the same moment can both fail.
                await asyncio.sleep(_POLL_SECONDS * random.uniform(1, 2))

    async def _send_changes(self, agent: Agent, folder: Path, cursors: Cursors) -> None:
        result = self.result
        listing = await asyncio.to_thread(find_sessions, agent, folder, result.problems)
        result.sessions = len(listing)
        if not listing:
            return
        await self._rewind_if_ahead(cursors)
        work = Work(agent.name, listing, await self._in_turn(cursors.behind, listing))
        if not work.cursors:
            return
        result.changed_sessions = len(work.cursors)
        result.new_bytes = sum(map(work.new_bytes, work.cursors))
        self._on_progress(result)
        async with aclosing(read_batches(work)) as batches:
            async for batch in batches:
                await self._send_batch(batch, cursors)
                result.problems += batch.problems
                result.read_bytes += batch.new_bytes
                self._on_progress(result)

    async def _rewind_if_ahead(self, cursors: Cursors) -> None:
        # An outage must not cost us the receipt.
        await record(self._accounting, RecordEventsRequest())
        # Asking stores the receipt, so a kill before the answer is acted on must leave us none.
        receipt = await self._in_turn(cursors.take_receipt)
        request = RecordEventsRequest(events=[Event.FromString(receipt)])
        if receipt and (await record(self._accounting, request)).verdicts == [VERDICT_DUPLICATE]:
            await self._in_turn(cursors.advance, [], receipt)
        else:
            await self._in_turn(cursors.rewind)

    async def _send_batch(self, batch: Batch, cursors: Cursors) -> None:
        request, receipt = RecordEventsRequest.FromString(batch.request), b""
        if request.events:
            # Either can serve, should the other be refused.
            marked = {index: request.events[index] for index in (0, len(request.events) - 1)}
            for event in marked.values():
                event.session_observed.closed_gaps.append(f"receipt:{os.urandom(8).hex()}")
            await self._in_turn(cursors.note_claims, batch.cursors)
            refused = refusals(await record(self._accounting, request))
            for index, reason in refused.items():
                self._refused.add(batch.names[index])
                self.result.refusals.append(f"{as_text(batch.names[index])}: {reason}")
            for index in sorted(marked.keys() - refused.keys()):
                del marked[index].session_observed.responses[:]
                receipt = marked[index].SerializeToString()
        sent = batch.cursors[:-1] if batch.continued else batch.cursors
        stored = [cursor for cursor in sent if cursor.name not in self._refused]
        await self._in_turn(cursors.advance, stored, receipt)
