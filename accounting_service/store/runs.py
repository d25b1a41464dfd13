"""The stored runs."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from sqlalchemy import Connection, func, select, tuple_

from accounting_service.ledger.questions import Filters
from accounting_service.ledger.runs import Run, started_at
from accounting_service.store.encoding import decoder, encode
from accounting_service.store.tables import runs
from service_kit import bulk

_decode = decoder(Run)
_STATES = select(runs.c.run_id, runs.c.state)


def load(connection: Connection, run_ids: Iterable[str], by: str = "run_id") -> dict[str, Run]:
    rows = bulk.read_rows(connection, runs, by, [(each,) for each in run_ids], "run_id, state")
    return {run_id: _decode(state) for run_id, state in rows}


def saving(changed: Mapping[str, Run]) -> bulk.Write:
    rows = [
        (
            run_id,
            run.origin.parent_run_id or None,
            started_at(run),
            encode(run),
            run.origin.source,
            run.origin.workflow,
            run.invocations[max(run.invocations)].status,
            run.origin.team,
        )
        for run_id, run in changed.items()
    ]
    return bulk.Write(runs, rows, "replace")


def load_with_descendants(connection: Connection, run_ids: Collection[str]) -> dict[str, Run]:
    """Most runs have no sub-runs, and take one query."""
    found = load(connection, run_ids, by="run_id or parent_run_id")
    add_descendants(connection, found, found.keys() - run_ids)
    return found


def load_with_ancestors(connection: Connection, run_ids: Iterable[str]) -> dict[str, Run]:
    found: dict[str, Run] = {}
    while level := load(connection, run_ids):
        found.update(level)
        run_ids = {run.origin.parent_run_id for run in level.values()} - {"", *found}
    return found


def add_descendants(connection: Connection, found: dict[str, Run], parents: Iterable[str]) -> None:
    while children := load(connection, parents, by="parent_run_id"):
        parents = children.keys() - found.keys()
        found.update(children)


def ids_after(connection: Connection, run_id: str, limit: int) -> list[str]:
    query = select(runs.c.run_id).where(runs.c.run_id > run_id).order_by(runs.c.run_id)
    return list(connection.scalars(query.limit(limit)))


def newest_first(
    connection: Connection,
    before: tuple[int, str] | None,
    prefix: str,
    parent: str,
    with_sub_runs: bool,
    filters: Filters,
) -> Iterator[tuple[str, Run]]:
    """The filters are on "run", "source", "workflow", "status" and "team"."""
    query = _STATES.order_by(runs.c.started_at.desc(), runs.c.run_id.desc())
    query = query.where(
        *(runs.c["run_id" if key == "run" else key].in_(filters[key]) for key in filters)
    )
    if prefix:
        query = query.where(func.substr(runs.c.run_id, 1, len(prefix)) == prefix)
    if parent:
        query = query.where(runs.c.parent_run_id == parent)
    elif not with_sub_runs:
        # As an expression, so that SQLite walks the index of start times and not that of parents.
        query = query.where(func.coalesce(runs.c.parent_run_id, "") == "")
    limit = 128
    while True:
        position = tuple_(runs.c.started_at, runs.c.run_id)
        rest = query.where(position < tuple_(*before)) if before else query
        rows = connection.execute(rest.limit(limit)).all()
        for run_id, state in rows:
            run = _decode(state)
            before = (started_at(run), run_id)
            yield run_id, run
        if len(rows) < limit:
            return
        limit = min(limit * 4, 8192)
