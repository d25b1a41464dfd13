"""The transaction that stores events: a verdict for each, then prices, then the books."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from accounting_service.ledger.entries import Entry, is_duplicate, reports_in
from accounting_service.ledger.runs import may_hold, note_entry
from accounting_service.ledger.sums import Sum
from accounting_service.prices.book import PriceBook
from accounting_service.store import events, tables
from accounting_service.store.books import Books
from accounting_service.store.nodes import NodeKey
from runtally_api.accounting.v1.accounting_pb2 import (
    VERDICT_CONFLICT,
    VERDICT_DUPLICATE,
    VERDICT_STORED,
    Verdict,
)
from service_kit import bulk
from service_kit.crash_points import crash_point


class Recorded(NamedTuple):
    verdicts: list[Verdict.ValueType]
    change_by_model: dict[str, Sum]


def record(connection: Connection, entries: Sequence[Entry], prices: PriceBook) -> Recorded:
    """Also sets the `reports` of the entries that it stores."""
    books = Books(connection, {entry.run_id for entry in entries})
    runs = books.runs
    doubtful = {
        (entry.run_id, entry.invocation, entry.sequence)
        for entry in entries
        if may_hold(runs[entry.run_id], entry)
    }
    stored = events.bodies_of(connection, list(doubtful))

    verdicts = []
    rows = []
    changed_runs = set()
    by_node: dict[NodeKey, list[Entry]] = {}
    for entry in entries:
        run_id = entry.run_id
        identity = (run_id, entry.invocation, entry.sequence)
        if identity in stored:
            same = is_duplicate(entry.body, *stored[identity])
            verdicts.append(VERDICT_DUPLICATE if same else VERDICT_CONFLICT)
            continue
        stored[identity] = (entry.body, None)
        verdicts.append(VERDICT_STORED)
        changed_runs.add(run_id)
        run = runs[run_id]
        note_entry(run, entry)
        entry.reports = reports_in(entry)
        for report in entry.reports:
            prices.price(report, run.prices)
        rows.append(events.row_of(entry))
        if entry.node_id:
            by_node.setdefault((run_id, entry.node_id, entry.iteration), []).append(entry)

    for of_node in by_node.values():
        of_node.sort(key=_position)
    bulk.write_rows(connection, tables.events, rows, "fail")
    books.apply(by_node)
    change_by_model = books.save(changed_runs)
    crash_point("accounting_before_commit")
    return Recorded(verdicts, change_by_model)


def _position(entry: Entry) -> tuple[int, int]:
    return entry.invocation, entry.sequence
