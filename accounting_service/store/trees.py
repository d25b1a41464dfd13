"""What the descendants of each run have spent, so that a budget check reads no tree."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, select

from accounting_service.ledger.runs import Run, Spent, spent_by, spent_by_all
from accounting_service.store import runs, tables
from accounting_service.store.encoding import decoder, encode
from accounting_service.store.tables import trees
from service_kit import bulk

_decode = decoder(Spent)


class Share(NamedTuple):
    """What one run adds to its ancestors."""

    parent: str
    spent: Spent


NO_SHARE = Share("", Spent())


def share_of(run: Run) -> Share:
    parent = run.origin.parent_run_id
    return Share(parent, spent_by(run)) if parent else NO_SHARE


def below(connection: Connection, run_ids: Iterable[str]) -> dict[str, Spent]:
    keys = [(run_id,) for run_id in run_ids]
    rows = bulk.read_rows(connection, trees, "run_id", keys, "run_id, below")
    return {run_id: _decode(spent) for run_id, spent in rows}


def ancestors(run_id: str, parent: str, known: Mapping[str, Run]) -> Iterator[str]:
    """Each is there once, even in a cycle. The last may not be stored yet."""
    seen = {"", run_id}
    while parent not in seen:
        yield parent
        seen.add(parent)
        parent = known[parent].origin.parent_run_id if parent in known else ""


def update(connection: Connection, shares: Mapping[str, tuple[Share, Share]]) -> None:
    """Takes each run's share as it was and as it is. The runs must be saved already."""
    changed = {run_id: (was, now) for run_id, (was, now) in shares.items() if was != now}
    if not changed:
        return
    parents = {share.parent for pair in changed.values() for share in pair} - {""}
    known = runs.load_with_ancestors(connection, parents)
    above = parents | {run.origin.parent_run_id for run in known.values()}
    stored = below(connection, changed.keys() | above)

    sums: dict[str, Spent] = {}
    stale: set[str] = set()
    for run_id, (was, now) in changed.items():
        if was.parent != now.parent and (was.parent or run_id in stored):
            # It has moved, or came after its own sub-runs.
            stale.update(*(ancestors("", share.parent, known) for share in (was, now)))
            continue
        change = now.spent + -was.spent
        for ancestor in ancestors(run_id, now.parent, known):
            sums[ancestor] = (sums.get(ancestor) or stored.get(ancestor) or Spent()) + change
    save(connection, sums | {run_id: added_up(connection, run_id) for run_id in stale})


def added_up(connection: Connection, run_id: str) -> Spent:
    tree = runs.load_with_descendants(connection, [run_id])
    return spent_by_all(tree[each] for each in tree.keys() - {run_id})


def roots(connection: Connection) -> list[str]:
    """Every run that has a sum here, or should have."""
    parents = select(tables.runs.c.parent_run_id).where(tables.runs.c.parent_run_id.is_not(None))
    return list(connection.scalars(parents.union(select(trees.c.run_id))))


def save(connection: Connection, sums: Mapping[str, Spent]) -> None:
    rows = [(run_id, encode(spent)) for run_id, spent in sums.items()]
    bulk.write_rows(connection, trees, rows, "replace")
