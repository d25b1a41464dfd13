"""Sets all that follows from events beside a recount of them, and puts it right."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import mul

from msgspec.structs import asdict, astuple, replace
from sqlalchemy import Connection, delete, func, select

from accounting_service.ledger.money import format_usd
from accounting_service.ledger.nodes import Node, NodeKey
from accounting_service.ledger.periods import QUARTER, QUARTERS_PER_DAY, to_datetime
from accounting_service.ledger.postings import Postings, SpendKey, Split, post_run
from accounting_service.ledger.runs import Spent
from accounting_service.ledger.sums import NOTHING, Sum, add_to, total_of, without_zeros
from accounting_service.store import books, events, mentions, nodes, replay, runs, spend, trees
from accounting_service.store.books import Books
from accounting_service.store.tables import backlog, rebuilds
from service_kit import bulk

RUNS_AT_ONCE = 100
_BACKLOG = select(backlog.c.run_id).limit(RUNS_AT_ONCE)
MAX_DESCRIBED = 100

# Each figure of a sum gets a place of its own in one long number.
_PLACES = [1 << (192 * place) for place in range(len(Sum.__struct_fields__))]


@dataclass
class Findings:
    # How many rebuilds had changed the spend table when it was read.
    rebuilds: int
    runs: int = 0
    events: int = 0
    described: list[str] = field(default_factory=list)
    wrong_runs: list[str] = field(default_factory=list)
    wrong_trees: list[str] = field(default_factory=list)
    # What must be added to each row that is wrong.
    spend_lacks: dict[SpendKey, Sum] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.wrong_runs) + len(self.wrong_trees) + len(self.spend_lacks)

    def describe(self, difference: str) -> None:
        if len(self.described) < MAX_DESCRIBED:
            self.described.append(difference)


def examine(connection: Connection) -> Findings:
    """All in one transaction, so that it sees one moment while events go on arriving.

    The spend table may be larger than memory. So each of its days is compared by a checksum, and
    only those that differ are recounted again, row by row.
    """
    findings = Findings(_count_rebuilds(connection))
    checksums: Counter[int] = Counter()
    for found, postings in _recounts(connection):
        _examine_runs(connection, found, postings, findings)
        for each in postings.values():
            _add_checksums(checksums, each.rows().items())
    for day in spend.days(connection):
        _add_checksums(checksums, _negated(spend.rows_of_day(connection, day)))
    if days := {day for day, checksum in checksums.items() if checksum}:
        _examine_days(connection, days, findings)
    if not findings.wrong_runs:
        _examine_trees(connection, findings)
    return findings


def _recounts(connection: Connection) -> Iterator[tuple[replay.Recount, dict[str, Postings]]]:
    last = ""
    while run_ids := events.run_ids_after(connection, last, RUNS_AT_ONCE):
        found = replay.recount(connection, run_ids)
        yield (
            found,
            {id_: post_run(id_, run, found.nodes[id_].items()) for id_, run in found.runs.items()},
        )
        last = run_ids[-1]


def _examine_runs(
    connection: Connection,
    found: replay.Recount,
    postings: Mapping[str, Postings],
    findings: Findings,
) -> None:
    stored = runs.load(connection, found.runs)
    unindexed = mentions.runs_missing(connection, found.links.rows)
    pages: dict[str, list[tuple[NodeKey, Node]]] = {run_id: [] for run_id in found.runs}
    for key, _, page in nodes.pages_of_runs(connection, found.runs):
        pages[key[0]].append((key, page))
    traits = spend.load_traits(
        connection, {id_ for each in postings.values() for id_ in each.traits}
    )
    for run_id, run in found.runs.items():
        findings.runs += 1
        findings.events += sum(each.events for each in run.invocations.values())
        right = without_zeros(postings[run_id].quarters)
        blank = replace(run, sums={}, unpriced={}, unpriced_by_signature={})
        used = {id_ for *_, origin, model, _name, _fate in right for id_ in (origin, model)}
        if run_id not in stored:
            problem = "it has events, but is not among the runs"
        elif replace(stored[run_id], prices={}) != run:
            wrong, recounted = (total_of(each.sums.values()) for each in (stored[run_id], run))
            problem = _difference(wrong, recounted) or "its record is not what its events say"
        elif without_zeros(post_run(run_id, blank, pages[run_id]).quarters) != right:
            problem = "its nodes do not have the usage of their events"
        elif any(traits[number] != dict(postings[run_id].traits[number]) for number in used):
            problem = "its spend is filed under the wrong names"
        elif run_id in unindexed:
            problem = "the index of responses lacks some of its own"
        else:
            continue
        findings.wrong_runs.append(run_id)
        findings.describe(f"run {run_id}: {problem}")


def _examine_days(connection: Connection, days: set[int], findings: Findings) -> None:
    right: dict[SpendKey, Sum] = {}
    stored: dict[SpendKey, Sum] = {}
    for _, postings in _recounts(connection):
        for each in postings.values():
            for key, amount in each.rows().items():
                if _day(key) in days:
                    add_to(right, key, amount)
    for day in days:
        for key, amount in spend.rows_of_day(connection, day):
            add_to(stored, key, amount)
    for key in sorted(right.keys() | stored.keys()):
        has, should_have = stored.get(key, NOTHING), right.get(key, NOTHING)
        if has != should_have:
            findings.spend_lacks[key] = should_have + -has
            findings.describe(f"{_row_name(key)}: {_difference(has, should_have)}")


def _examine_trees(connection: Connection, findings: Findings) -> None:
    roots = trees.roots(connection)
    stored = trees.below(connection, roots)
    for run_id in roots:
        has, should_have = stored.get(run_id, Spent()), trees.added_up(connection, run_id)
        if has != should_have:
            findings.wrong_trees.append(run_id)
            problem = _difference(has.amount, should_have.amount) or "what has no price differs"
            findings.describe(f"the sub-runs of {run_id}: {problem}")


def _day(key: SpendKey) -> int:
    return key[2] - key[2] % QUARTERS_PER_DAY


def _add_checksums(checksums: Counter[int], rows: Iterable[tuple[SpendKey, Sum]]) -> None:
    """A checksum is linear in the amounts, so it does not matter how a row's amount is divided."""
    for key, amount in rows:
        checksums[_day(key)] += hash(repr(key)) * sum(map(mul, astuple(amount), _PLACES))


def _negated(rows: Iterable[tuple[SpendKey, Sum]]) -> Iterator[tuple[SpendKey, Sum]]:
    return ((key, -amount) for key, amount in rows)


def _row_name(key: SpendKey) -> str:
    split, span, start, run_id, _, _, name, _ = key
    period = f"{to_datetime(start * QUARTER):%Y-%m-%d}"
    if span == 1:
        period = f"the quarter hour from {to_datetime(start * QUARTER):%Y-%m-%d %H:%M} UTC"
    whose = {
        Split.NODE: f" of node {name}",
        Split.RUN: f" of run {run_id}",
        Split.LABEL: " of a label",
    }
    return f"spend{whose.get(Split(split), '')} in {period}"


def _difference(stored: Sum, recounted: Sum) -> str:
    def shown(name: str, figure: int) -> str:
        return f"{'-' * (figure < 0)}${format_usd(abs(figure))}" if name == "cost" else str(figure)

    return "; ".join(
        f"{name} is {shown(name, figure)}, and the events give {shown(name, right)}"
        for (name, figure), right in zip(asdict(stored).items(), astuple(recounted), strict=True)
        if figure != right
    )


def repair_runs(connection: Connection, run_ids: list[str]) -> None:
    """Leaves the spend table alone, as nobody knows what these runs have put into it."""
    of_runs = Books(connection, run_ids)
    of_runs.start_over()
    of_runs.save(run_ids, post_spend=False)


def repair_sums(connection: Connection, findings: Findings, now: int) -> bool:
    """Later events have only added to the rows, so they still lack the same.

    False if another rebuild has come between, and may have added it already.
    """
    books.lock(connection)
    if _count_rebuilds(connection) != findings.rebuilds:
        return False
    bulk.write_together(connection, spend.adding(findings.spend_lacks))
    spend.delete_emptied(connection, findings.spend_lacks)
    trees.save(connection, {id_: trees.added_up(connection, id_) for id_ in findings.wrong_trees})
    bulk.write_rows(connection, rebuilds, [(findings.rebuilds + 1, now)], "fail")
    return True


def _count_rebuilds(connection: Connection) -> int:
    return connection.scalar(select(func.max(rebuilds.c.number))) or 0


def next_of_backlog(connection: Connection) -> list[str]:
    return list(connection.scalars(_BACKLOG))


def take_from_backlog(connection: Connection) -> None:
    books.lock(connection)
    run_ids = next_of_backlog(connection)
    of_runs = Books(connection, run_ids)
    of_runs.start_over()
    of_runs.save(list(of_runs.runs))
    connection.execute(delete(backlog).where(backlog.c.run_id.in_(run_ids)))
