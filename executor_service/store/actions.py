"""Who did what to which run. A start needs no row here, since the run's own row says it all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Double, Row, column, exists, select

from executor_service.store.tables import actions, runs
from service_kit.statements import Given, Insert, Template


class Action(NamedTuple):
    time: float
    kind: str
    user: str
    team: str
    run_id: str
    detail: str


def _record(given: Given, insert: Insert) -> Any:
    took_effect = exists().where(runs.c.id == given["run_id"], runs.c.updated_at == given["since"])
    row = select(*[given[name] for name in Action._fields]).where(took_effect)
    return insert(actions).from_select(Action._fields, row)


# Follows a change in its transaction. `since` is the run's `updated_at` if that change was made.
RECORD = Template([*actions.c[Action._fields], column("since", Double)], _record)

_STARTS = select(
    *runs.c["number", "request", "team"],
    runs.c.created_at.label("time"),
    runs.c.owner.label("user"),
    runs.c.id.label("run_id"),
    runs.c.workflow.label("detail"),
    runs.c.team.label("team_of_run"),
).where(runs.c.id == runs.c.root_id)
_OTHERS = select(actions, runs.c.team.label("team_of_run")).join(
    runs, runs.c.id == actions.c.run_id
)


def add(connection: Connection, action: Action) -> None:
    connection.execute(actions.insert().values(action._asdict()))


def newest(
    connection: Connection, wanted: dict[str, str], before: Sequence[int], limit: int
) -> list[Sequence[Row[Any]]]:
    """The starts (with `request` in place of `kind`) and the others, each before a number."""
    found = []
    for source, number in zip((_STARTS.subquery(), _OTHERS.subquery()), before, strict=True):
        query = select(source).filter_by(**wanted).where(source.c.number < number)
        found.append(connection.execute(query.order_by(source.c.number.desc()).limit(limit)).all())
    return found
