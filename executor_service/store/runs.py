"""Finding runs."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
from sqlalchemy import (
    Connection,
    Double,
    Executable,
    Row,
    Select,
    and_,
    bindparam,
    case,
    exists,
    func,
    literal_column,
    select,
)

from executor_service.lifecycle.run import (
    UNDER_WAY,
    Ending,
    PastAnswer,
    Request,
    ResumeState,
    Run,
    Status,
)
from executor_service.store import tables
from executor_service.workspaces.model import Workspace
from service_kit import bulk
from service_kit.database import Database
from service_kit.errors import InvalidArgument, NotFound

_runs = tables.runs
_FIELDS = Run.__struct_fields__
_DECODERS: dict[str, Callable[[Any], object]] = {
    "request": msgspec.json.Decoder(Request).decode,
    "workspace": msgspec.json.Decoder(Workspace).decode,
    "resume_state": msgspec.json.Decoder(ResumeState).decode,
    "answers": msgspec.json.Decoder(tuple[PastAnswer, ...]).decode,
    "ending": msgspec.json.Decoder(Ending).decode,
}
_SELECT = select(*[_runs.c[name] for name in _FIELDS])
_BY_ID = _SELECT.where(_runs.c.id == bindparam("run_id"))
_ID_AND_STATUS = f"{_runs.name}.id, status"
_IS_TOP_LEVEL = _runs.c.parent_id.is_(None)
# Inside a JSON string these quotes would be escaped, so no error's text can match.
_NEEDS_A_PERSON = (_runs.c.status == Status.PAUSED) & (
    _runs.c.wake_at.is_(None) | _runs.c.ending.contains('"gate":{')
)
# Without it PostgreSQL does not see that its index has the top-level runs in order, and sorts them.
_BY_PARENT = _runs.c.parent_id.desc()
# Each goes by one index, however many runs wait. Only a paused run has a `wake_at`.
_WAITING = _SELECT.where(_runs.c.id == _runs.c.root_id).limit(bindparam("limit"))
_DUE = (
    _WAITING.where(_runs.c.wake_at <= bindparam("now")).order_by(_runs.c.wake_at),
    _WAITING.where(_runs.c.signalled_at > 0, _runs.c.wake_at.is_not(None)),
)
_QUEUE_ORDER = (_runs.c.queued_at, _runs.c.number)
_IS_RUNNING = _runs.c.status == Status.RUNNING
_HELD = _SELECT.where(
    _IS_RUNNING, _runs.c.holder == bindparam("holder"), _runs.c.id == _runs.c.root_id
).order_by(_runs.c.number)
_HOLDERS = select(_runs.c.holder).distinct()
_HOLDERS = _HOLDERS.where(_IS_RUNNING, _runs.c.holder.startswith(bindparam("prefix")))
_HOLDINGS = select(*_runs.c["id", "invocation", "cancel_requested", "signalled_at"])


def _from_row(row: Row[Any]) -> Run:
    values: dict[str, Any] = dict(zip(_FIELDS, row, strict=False))
    for name, decode in _DECODERS.items():
        if values[name] is not None:
            values[name] = decode(values[name])
    values["status"] = Status(values["status"])
    return Run(**values)


def get(connection: Connection, run_id: str) -> Run | None:
    row = connection.execute(_BY_ID, {"run_id": run_id}).first()
    return None if row is None else _from_row(row)


def _of_team(only_team: str | None) -> Select[Any]:
    return _SELECT if only_team is None else _SELECT.where(_runs.c.team == only_team)


def find(connection: Connection, name: str, only_team: str | None = None) -> Run:
    """The run that a person means by an id, or a prefix of one."""
    if not name:
        raise InvalidArgument("run_id is required")
    rows: Sequence[Row[Any]] = []
    if re.fullmatch("[0-9a-f]{1,32}", name):
        if (run := get(connection, name)) and only_team in (None, run.team):
            return run
        query = _of_team(only_team).where(_runs.c.id > name, _runs.c.id < f"{name}g").limit(2)
        rows = connection.execute(query).all()
    if not rows:
        raise NotFound(f"no run {name[:80]!r}")
    if len(rows) > 1:
        raise InvalidArgument(f"several runs begin with {name!r}; give more of the id")
    return _from_row(rows[0])


def last(connection: Connection, project: str, caller_key: str, only_team: str | None) -> Run:
    """The newest run that this caller started from this project. Those of format 1 name none."""
    query = _of_team(only_team).where(_runs.c.project == project, _runs.c.id == _runs.c.root_id)
    query = query.where(_runs.c.caller_key.in_([caller_key, ""])).order_by(_runs.c.number.desc())
    if row := connection.execute(query.limit(1)).first():
        return _from_row(row)
    where = f" from {project}" if project else ""
    raise NotFound(f"you have started no run{where}; `runtally runs` lists all runs")


def with_key(connection: Connection, idempotency_key: str) -> Run | None:
    row = connection.execute(_SELECT.where(_runs.c.idempotency_key == idempotency_key)).first()
    return None if row is None else _from_row(row)


def nearest_below(connection: Connection, run_id: str, statuses: Sequence[Status]) -> list[Run]:
    """The sub-runs with one of these statuses, at any depth, but for those below another such."""
    found, level = list[Run](), [(run_id,)]
    while below := bulk.read_rows(connection, _runs, "parent_id", level, _ID_AND_STATUS):
        found += [find(connection, child) for child, status in below if status in statuses]
        level = [(child,) for child, status in below if status not in statuses]
    return found


def tree(connection: Connection, run: Run) -> list[str]:
    """The ids of a run and all its descendants."""
    found, level = [run.id], [(run.id,)]
    while below := bulk.read_rows(connection, _runs, "parent_id", level, f"{_runs.name}.id"):
        level = [(run_id,) for (run_id,) in below]
        found += [run_id for (run_id,) in below]
    return found


def search_text(run: Run) -> str:
    """What a search looks through. It is stored as the run is created."""
    request = run.request
    labels = [f"{key}={value}" for key, value in request.labels.items()]
    parts = [run.workflow, *labels, run.owner, request.message, *request.inputs.values()]
    return " ".join(map(str, parts))[:1000].casefold().replace("\0", " ")


def newest(
    connection: Connection,
    *,
    only_team: str | None,
    status: Status | None,
    workflow: str,
    parent_id: str | None,
    include_sub_runs: bool,
    waiting: bool,
    due_at: float | None,
    labels: Mapping[str, str],
    search: str,
    run_ids: list[str],
    before: int | None,
    limit: int,
) -> dict[int, Run]:
    """Runs by their number, newest first."""
    query = _of_team(only_team).add_columns(_runs.c.number).limit(limit)
    if status:
        query = query.where(_runs.c.status == status)
    if workflow:
        query = query.where(_runs.c.workflow == workflow)
    if run_ids:
        query = query.where(bulk.is_one_of(connection, _runs.c.id, run_ids))
    for word in search.casefold().split():
        is_in_text = _runs.c.search_text.contains(word, autoescape=True)
        query = query.where(is_in_text | _runs.c.id.startswith(word, autoescape=True))
    if waiting:
        query = query.where(_NEEDS_A_PERSON)
    if due_at is not None:
        is_signalled = _runs.c.signalled_at.is_not(None) & _runs.c.wake_at.is_not(None)
        is_due = (_runs.c.wake_at <= due_at) | is_signalled
        query = query.where(_runs.c.status == Status.PAUSED, is_due)
    if parent_id or not include_sub_runs:
        query = query.where(_runs.c.parent_id == parent_id).order_by(_BY_PARENT)
    query = query.order_by(_runs.c.number.desc())
    for key, value in labels.items():
        # An input may look the same in the JSON, so this only narrows the search.
        pair = msgspec.json.encode({key: value}).decode()[1:-1]
        query = query.where(_runs.c.request.contains(pair, autoescape=True))
    found: dict[int, Run] = {}
    while True:
        rest = query if before is None else query.where(_runs.c.number < before)
        page = {row.number: _from_row(row) for row in connection.execute(rest)}
        found |= {n: run for n, run in page.items() if labels.items() <= run.request.labels.items()}
        if len(page) < limit or len(found) >= limit:
            return found
        before = min(page)


def count_queued(connection: Connection, team: str) -> int:
    query = select(func.count()).where(_runs.c.status == Status.PENDING, _IS_TOP_LEVEL)
    return connection.scalar(query.where(_runs.c.team == team)) or 0


def held_by(connection: Connection, holder: str) -> list[Run]:
    """Top-level runs only."""
    return [_from_row(row) for row in connection.execute(_HELD, {"holder": holder})]


def holders(connection: Connection, prefix: str) -> list[str]:
    return sorted(connection.scalars(_HOLDERS, {"prefix": prefix}))


def holdings(connection: Connection, run_ids: list[str]) -> dict[str, Row[Any]]:
    """What others may have changed of the runs that this executor holds."""
    rows = connection.execute(_HOLDINGS.where(bulk.is_one_of(connection, _runs.c.id, run_ids)))
    return {row.id: row for row in rows}


def due(connection: Connection, now: float, limit: int) -> list[Run]:
    """Top-level runs whose time or event has come."""
    found: dict[str, Run] = {}
    for query in _DUE:
        rows = connection.execute(query, {"now": now, "limit": limit})
        found |= {run.id: run for run in map(_from_row, rows)}
    return list(found.values())[:limit]


def claimable(
    connection: Connection,
    database: Database,
    holder: str,
    spared_holders: str,
    limit: int,
    last_turns: Mapping[str, int],
) -> tuple[list[Run], float]:
    """The runs that name `holder`, then `limit` that are queued or whose lease has run out; and
    the database's time. Holders whose name begins with `spared_holders` keep their runs.

    The team with the fewest runs going is served first, then the one whose last turn is earliest.
    """
    query, clock = _claimable(database.driver.now)
    last_turn = case({"": 0, **last_turns}, value=_runs.c.team, else_=0)
    given = {"holder": holder, "spared": spared_holders, "limit": limit}
    rows = connection.execute(query.order_by(last_turn, *_QUEUE_ORDER), given).all()
    found = [*held_by(connection, holder), *map(_from_row, rows)]
    return found, connection.execute(clock).scalar_one()


@cache
def _claimable(now_in_sql: str) -> tuple[Select[*tuple[Any, ...]], Executable]:
    now = literal_column(now_in_sql, Double)
    lease, named = tables.leases.c, func.coalesce(_runs.c.holder, "")
    is_held = exists().where(lease.holder == _runs.c.holder, lease.expires_at > now)
    is_free = and_(~is_held, named != bindparam("holder"), ~named.startswith(bindparam("spared")))
    # Within its team: those that are going, then those that wait.
    place = func.row_number().over(partition_by=_runs.c.team, order_by=(is_free, *_QUEUE_ORDER))
    under_way = (
        select(_runs.c.number, is_free.label("is_free"), place.label("place"))
        .where(_runs.c.status.in_(UNDER_WAY), _runs.c.id == _runs.c.root_id)
        .subquery()
    )
    query = _SELECT.join(under_way, under_way.c.number == _runs.c.number).where(under_way.c.is_free)
    return query.order_by(under_way.c.place).limit(bindparam("limit")), select(now)
