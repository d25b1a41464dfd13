"""The changes that stored events allow: pruning outputs, pricing again, and voiding usage."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message
from sqlalchemy import Connection, Table, select, tuple_

from accounting_service.ledger.counting import count
from accounting_service.ledger.entries import Entry, blank_output, content_digest, output_of
from accounting_service.ledger.nodes import NodeKey
from accounting_service.ledger.reports import Report, voided
from accounting_service.ledger.repricing import Changes, differs, note_changes
from accounting_service.prices.book import PriceBook
from accounting_service.store import events, replay, runs
from accounting_service.store.books import Books
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit import bulk

Selector = Callable[[Report], bool]


def prune(connection: Connection, run_ids: Iterable[str]) -> int:
    """Returns how many bytes of output were removed."""
    existing = runs.load(connection, run_ids)
    if not existing:
        return 0
    books = Books(connection, existing)
    freed_bytes = 0
    pruned: set[NodeKey] = set()

    def remove_output(event: Event, entry: Entry) -> bool:
        nonlocal freed_bytes
        if output := output_of(event):
            freed_bytes += len(output.encode())
            blank_output(event)
            entry.digest, entry.body = content_digest(entry.body), event.SerializeToString()
            pruned.add(_holder(entry))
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
    changed: set[NodeKey] = set()

    def price_again(_: Event, entry: Entry) -> bool:
        used = books.runs[entry.run_id].prices
        again = [prices.price_again(r, used) if selects(r) else r for r in entry.reports]
        if not any(map(differs, entry.reports, again)):
            return False
        entry.reports = again
        changed.add(_holder(entry))
        return True

    rewrite = events.Rewrite(connection)
    for run_id in run_ids:
        rewrite.change(run_id, price_again)
    before = replay.settled(connection, changed, {}, {}, books.runs)
    rewrite.save()
    after = replay.settled(connection, changed, {}, {}, books.runs)
    books.rebuild(changed)
    books.save(run_ids)
    changes: Changes = {}
    for key, node in after.items():
        for old, new in zip(before[key].attempts, node.attempts, strict=True):
            note_changes(changes, count(old, 0), count(new, 0), books.runs[key[0]].prices)
    return changes


def void(connection: Connection, run_ids: Iterable[str]) -> bool:
    """Makes every report that these runs have so far count as nothing. False if there is none."""
    books = Books(connection, run_ids)
    changed: set[NodeKey] = set()

    def void_reports(_: Event, entry: Entry) -> bool:
        if all(report.voided for report in entry.reports):
            return False
        books.runs[entry.run_id].voided = True
        entry.reports = [voided(report) for report in entry.reports]
        changed.add(_holder(entry))
        return True

    rewrite = events.Rewrite(connection)
    for run_id in books.runs:
        rewrite.change(run_id, void_reports)
    rewrite.save()
    books.rebuild(changed)
    books.save({key[0] for key in changed})
    return bool(changed)


def _holder(entry: Entry) -> NodeKey:
    return entry.run_id, entry.node_id, entry.iteration if entry.node_id else ""


def save_record(connection: Connection, table: Table, time: int, id_: str, record: Message) -> None:
    bulk.write_rows(connection, table, [(time, id_, record.SerializeToString())], "replace")


def records_before(
    connection: Connection,
    table: Table,
    before: tuple[Any, ...] | None,
    limit: int,
    wanted: Mapping[str, str],
) -> Sequence[Any]:
    query = select(table).filter_by(**wanted).order_by(table.c.time.desc(), table.c.id.desc())
    if before:
        query = query.where(tuple_(table.c.time, table.c.id) < tuple_(*before))
    return connection.execute(query.limit(limit)).all()
