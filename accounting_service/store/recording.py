"""The transaction that stores events: a verdict for each, then prices, then the books."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Connection

from accounting_service.ledger.entries import Entry, is_duplicate, reports_in
from accounting_service.ledger.nodes import NodeKey
from accounting_service.ledger.runs import Run, may_be_same, note_entry, surely_new
from accounting_service.ledger.sessions import Session, run_id_of
from accounting_service.ledger.sums import Sum
from accounting_service.prices.book import PriceBook
from accounting_service.store import events, replay, runs
from accounting_service.store.books import Books
from runtally_api.accounting.v1.accounting_pb2 import (
    VERDICT_CONFLICT,
    VERDICT_DUPLICATE,
    VERDICT_INVALID,
    VERDICT_STORED,
    Verdict,
)
from service_kit.crash_points import crash_point


class Recorded(NamedTuple):
    verdicts: list[Verdict.ValueType]
    change_by_model: dict[str, Sum]


def record(connection: Connection, entries: Sequence[Entry], prices: PriceBook) -> Recorded:
    """Also sets the `reports` of the entries that it stores. Those that their sender may not add
    are INVALID.
    """
    books = Books(connection, {entry.run_id for entry in entries})
    verdicts = [VERDICT_STORED] * len(entries)
    numbered: dict[int, Entry] = {}
    observed: dict[int, Entry] = {}
    by_run: defaultdict[str, list[Entry]] = defaultdict(list)
    foreign = _foreign(connection, books.runs, entries)
    for index, entry in enumerate(entries):
        if index in foreign:
            verdicts[index] = VERDICT_INVALID
            continue
        run, is_observed = books.runs[entry.run_id], bool(entry.agent)
        if is_observed != run.is_session:
            if run.invocations or run.is_session or entry.run_id in by_run:
                verdicts[index] = VERDICT_CONFLICT
                continue
            run.is_session = True
        if is_observed:
            observed[index] = entry
        else:
            numbered[index] = entry
            by_run[entry.run_id].append(entry)
    doubtful = {
        run_id for run_id, of_run in by_run.items() if not surely_new(books.runs[run_id], of_run)
    }
    if doubtful:
        for run_id in doubtful:
            del by_run[run_id]
        by_run |= _sift(connection, numbered, doubtful, verdicts)

    by_node: defaultdict[NodeKey, list[Entry]] = defaultdict(list)
    for run_id, of_run in by_run.items():
        run = books.runs[run_id]
        for entry in of_run:
            note_entry(run, entry)
            _price(entry, run, prices)
            if entry.node_id:
                by_node[run_id, entry.node_id, entry.iteration].append(entry)
    if observed:
        by_run |= _observe(connection, books, observed, verdicts, prices)
    events.add(connection, by_run.values())
    books.apply(by_node)
    change_by_model = books.save(by_run)
    crash_point("accounting_before_commit")
    return Recorded(verdicts, change_by_model)


def _foreign(
    connection: Connection, stored: Mapping[str, Run], entries: Sequence[Entry]
) -> set[int]:
    """The positions of the entries that are for another sender's run, or under another team's."""
    named = [(index, entry, entry.sender) for index, entry in enumerate(entries) if entry.sender]
    if not named:
        return set()
    parents = runs.load(connection, {_parent_of(entry) for _, entry, _ in named} - {""})
    senders = {run_id: run.sender for run_id, run in stored.items() if run.invocations}
    foreign = set()
    for index, entry, sender in named:
        parent = parents.get(_parent_of(entry), Run())
        # A session may have several senders, and decides for itself.
        is_own = bool(entry.agent) or senders.setdefault(entry.run_id, sender) == sender
        if not (is_own and may_be_same(parent.origin.team, sender.team)):
            foreign.add(index)
    return foreign


def _parent_of(entry: Entry) -> str:
    if entry.agent:
        return run_id_of(entry.payload.parent_session_id) if entry.payload.parent_session_id else ""
    return entry.payload.parent_run_id if entry.kind == "invocation_started" else ""


def _price(entry: Entry, run: Run, prices: PriceBook) -> None:
    entry.reports = reports_in(entry)
    for report in entry.reports:
        prices.price(report, run.prices)


def _observe(
    connection: Connection,
    books: Books,
    entries: Mapping[int, Entry],
    verdicts: list[Verdict.ValueType],
    prices: PriceBook,
) -> dict[str, list[Entry]]:
    """Merges the entries into their sessions. Numbers and returns those that add something."""
    run_ids = {entry.run_id for entry in entries.values()}
    known = [run_id for run_id in run_ids if books.runs[run_id].invocations]
    sessions = {run_id: Session(run_id) for run_id in run_ids}
    sessions |= replay.whole_runs(connection, known).sessions
    new: dict[str, list[Entry]] = {}
    for index, entry in entries.items():
        run = books.runs[entry.run_id]
        _price(entry, run, prices)
        if entry.sender and not sessions[entry.run_id].is_open_to(entry.sender):
            verdicts[index] = VERDICT_INVALID
        elif sessions[entry.run_id].take(entry):
            entry.sequence = run.invocations[1].last_sequence + 1 if run.invocations else 1
            note_entry(run, entry)
            new.setdefault(entry.run_id, []).append(entry)
        else:
            verdicts[index] = VERDICT_DUPLICATE
    books.observe({run_id: sessions[run_id] for run_id in new})
    return new


def _sift(
    connection: Connection,
    entries: Mapping[int, Entry],
    run_ids: set[str],
    verdicts: list[Verdict.ValueType],
) -> dict[str, list[Entry]]:
    """The new entries of these runs, in order. The others get their verdicts."""
    identities = {
        index: (entry.run_id, entry.invocation, entry.sequence)
        for index, entry in entries.items()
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
