"""The two changes that stored events allow: pruning their outputs, and pricing them again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, select, tuple_

from accounting_service.ledger.counting import count
from accounting_service.ledger.entries import Entry, blank_output, content_digest, output_of
from accounting_service.ledger.nodes import Position
from accounting_service.ledger.reports import Report
from accounting_service.ledger.repricing import Changes, differs, note_changes
from accounting_service.prices.book import PriceBook
from accounting_service.store import events, runs
from accounting_service.store.books import Books
from accounting_service.store.nodes import NodeKey
from accounting_service.store.tables import repricings
from runtally_api.accounting.v1.events_pb2 import Event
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
    pruned: dict[NodeKey, list[Position]] = {}

    def remove_output(event: Event, entry: Entry) -> bool:
        nonlocal freed_bytes
        if output := output_of(event):
            freed_bytes += len(output.encode())
            blank_output(event)
            entry.digest, entry.body = content_digest(entry.body), event.SerializeToString()
            pruned[entry.run_id, entry.node_id, entry.iteration] = []
        return bool(output)

    rewrite = events.Rewrite(connection)
    for run_id in existing:
        rewrite.change(run_id, remove_output)
    rewrite.save()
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
    changed: dict[NodeKey, list[Position]] = {}

    def price_again(_: Event, entry: Entry) -> bool:
        used = books.runs[entry.run_id].prices
        again = [prices.price_again(r, used) if selects(r) else r for r in entry.reports]
        if not any(map(differs, entry.reports, again)):
            return False
        entry.reports = again
        changed[entry.run_id, entry.node_id, entry.iteration] = []
        return True

    rewrite = events.Rewrite(connection)
    for run_id in books.runs:
        rewrite.change(run_id, price_again)
    before = books.replay(changed)
    rewrite.save()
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
