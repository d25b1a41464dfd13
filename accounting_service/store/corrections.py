"""The two changes that stored events allow: pruning their outputs, and pricing them again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, select, tuple_

from accounting_service.ledger.counting import count
from accounting_service.ledger.entries import blank_output, content_digest, output_of
from accounting_service.ledger.nodes import Position
from accounting_service.ledger.reports import Report
from accounting_service.ledger.repricing import Changes, differs, note_changes
from accounting_service.prices.book import PriceBook
from accounting_service.store import events, runs, tables
from accounting_service.store.books import Books
from accounting_service.store.nodes import NodeKey
from accounting_service.store.tables import repricings
from runtally_api.accounting.v1.spend_pb2 import Repricing
from service_kit import bulk

Selector = Callable[[Report], bool]


def prune(connection: Connection, run_ids: Iterable[str]) -> int:
    """Returns how many bytes of output were removed."""
    existing = runs.load(connection, run_ids)
    if not existing:
        return 0
    books = Books(connection, existing)
    freed_bytes = 0
    rows = []
    pruned: dict[NodeKey, list[Position]] = {}
    for run_id in existing:
        for row in events.rows_after(connection, run_id, (0, 0)):
            event, entry = events.entry_in(row)
            if output := output_of(event):
                freed_bytes += len(output.encode())
                blank_output(event)
                digest, entry.body = content_digest(entry.body), event.SerializeToString()
                entry.payload = None
                rows.append(events.row_of(entry, digest))
                pruned[run_id, entry.node_id, entry.iteration] = []
    bulk.write_rows(connection, tables.events, rows, "replace")
    books.rebuild(pruned)
    books.save(existing)
    return freed_bytes


def runs_to_reprice(
    connection: Connection, run_ids: Sequence[str], selects: Selector, prices: PriceBook
) -> set[str]:
    return {
        run_id
        for run_id, reports in events.reports_of_runs(connection, run_ids)
        if any(selects(each) and differs(each, prices.price_again(each, {})) for each in reports)
    }


def reprice(
    connection: Connection, run_ids: set[str], selects: Selector, prices: PriceBook
) -> Changes:
    books = Books(connection, run_ids)
    rows = []
    changed: dict[NodeKey, list[Position]] = {}
    for run_id, run in books.runs.items():
        for row in events.rows_after(connection, run_id, (0, 0)):
            entry = events.entry_in(row)[1]
            again = [
                prices.price_again(each, run.prices) if selects(each) else each
                for each in entry.reports
            ]
            if any(map(differs, entry.reports, again)):
                entry.reports = again
                rows.append(events.row_of(entry, row.digest))
                changed[run_id, entry.node_id, entry.iteration] = []

    before = books.replay(changed)
    bulk.write_rows(connection, tables.events, rows, "replace")
    changes: Changes = {}
    for key, node in books.rebuild(changed).items():
        for old, new in zip(before[key].attempts, node.attempts, strict=True):
            note_changes(changes, count(old, 0), count(new, 0), books.runs[key[0]].prices)
    books.save(run_ids)
    return changes


def save_repricing(connection: Connection, time: int, repricing_id: str, record: Repricing) -> None:
    row = (time, repricing_id, record.SerializeToString())
    bulk.write_rows(connection, repricings, [row], "replace")


def repricings_before(
    connection: Connection, before: tuple[Any, ...] | None, limit: int
) -> Sequence[Any]:
    query = select(repricings).order_by(repricings.c.time.desc(), repricings.c.id.desc())
    if before:
        query = query.where(tuple_(repricings.c.time, repricings.c.id) < tuple_(*before))
    return connection.execute(query.limit(limit)).all()
