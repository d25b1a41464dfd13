"""The transaction that stores events: a verdict for each, then prices, then the books."""

from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Connection

from accounting_service.ledger.entries import Entry, is_duplicate, reports_in
from accounting_service.ledger.runs import note_entry, surely_new
from accounting_service.ledger.sums import Sum
from accounting_service.prices.book import PriceBook
from accounting_service.store import events
from accounting_service.store.books import Books
from accounting_service.store.nodes import NodeKey
from runtally_api.accounting.v1.accounting_pb2 import (
    VERDICT_CONFLICT,
    VERDICT_DUPLICATE,
    VERDICT_STORED,
    Verdict,
)
from service_kit.crash_points import crash_point


class Recorded(NamedTuple):
    verdicts: list[Verdict.ValueType]
    change_by_model: dict[str, Sum]


def record(connection: Connection, entries: Sequence[Entry], prices: PriceBook) -> Recorded:
    """Also sets the `reports` of the entries that it stores."""
    by_run: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_run[entry.run_id].append(entry)
    books = Books(connection, by_run)
    verdicts = [VERDICT_STORED] * len(entries)
    doubtful = {
        run_id for run_id, of_run in by_run.items() if not surely_new(books.runs[run_id], of_run)
    }
    if doubtful:
        for run_id in doubtful:
            del by_run[run_id]
        by_run |= _sift(connection, entries, doubtful, verdicts)

    by_node: defaultdict[NodeKey, list[Entry]] = defaultdict(list)
    for run_id, of_run in by_run.items():
        run = books.runs[run_id]
        for entry in of_run:
            note_entry(run, entry)
            entry.reports = reports_in(entry)
            for report in entry.reports:
                prices.price(report, run.prices)
            if entry.node_id:
                by_node[run_id, entry.node_id, entry.iteration].append(entry)
    events.add(connection, by_run.values())
    books.apply(by_node)
    change_by_model = books.save(by_run)
    crash_point("accounting_before_commit")
    return Recorded(verdicts, change_by_model)


def _sift(
    connection: Connection,
    entries: Sequence[Entry],
    run_ids: set[str],
    verdicts: list[Verdict.ValueType],
) -> dict[str, list[Entry]]:
    """The new entries of these runs, in order. The others get their verdicts."""
    identities = {
        index: (entry.run_id, entry.invocation, entry.sequence)
        for index, entry in enumerate(entries)
        if entry.run_id in run_ids
    }
    stored = events.find(connection, identities.values())
    new: dict[str, list[Entry]] = {}
    for index, identity in sorted(identities.items(), key=itemgetter(1)):
        entry = entries[index]
        if earlier := stored.get(identity):
            same = is_duplicate(entry.body, earlier.body, earlier.digest)
            verdicts[index] = VERDICT_DUPLICATE if same else VERDICT_CONFLICT
        else:
            stored[identity] = events.StoredEvent(entry.time, entry.body, None)
            new.setdefault(entry.run_id, []).append(entry)
    return new
