"""Creates runs and changes their status. Each change is one compare-and-set."""

from asyncio import Future
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Boolean, case, column, update

from executor_service.delivery.events import invocation_started
from executor_service.delivery.shipper import Shipper
from executor_service.lifecycle.run import Run
from executor_service.store import files as stored_files
from executor_service.store.actions import RECORD, Action
from executor_service.store.files import Files
from executor_service.store.outbox import OPEN_INVOCATION, EventBatch
from executor_service.store.runs import search_text
from executor_service.store.tables import runs
from service_kit.batching import Batcher
from service_kit.database import Database
from service_kit.masking import mask, mask_within
from service_kit.statements import Given, Insert, Statement, Template, insert_all

_FIELDS = Run.__struct_fields__
_COMPARED = ("id", "status", "invocation")


class Change(Struct, frozen=True):
    # None creates the run.
    old: Run | None
    new: Run
    files: Files | None = None
    # What a caller did to cause it.
    action: Action | None = None

    @property
    def begins_invocation(self) -> bool:
        return self.new.invocation > (self.old.invocation if self.old else 0)


class RunWriter:
    def __init__(self, database: Database, shipper: Shipper) -> None:
        self._database = database
        self._shipper = shipper
        # A frozen executor may have locked a run that we do not hold. Ours must not wait for it.
        self._ours, self._others = Batcher(self._commit, 500), Batcher(self._commit, 500)

    def write(self, change: Change) -> Future[Run | None]:
        """Resolves to the run as stored, or to None if it had changed or existed already.

        The event that opens an invocation is written with its claim, so that none is without one.
        """
        may_be_anothers = change.old and (change.action or change.begins_invocation)
        return (self._others if may_be_anothers else self._ours).submit(change)

    async def close(self) -> None:
        await self._ours.stop()
        await self._others.stop()

    async def _commit(self, changes: list[Change]) -> list[Run | None]:
        if len({change.new.id for change in changes}) < len(changes):
            raise ValueError("a statement changes a run only once, so this batch must be split")
        openings = {
            change.new.id: EventBatch.of([invocation_started(change.new)])
            for change in changes
            if change.begins_invocation
        }
        actions = [
            each.action._asdict() | {"since": each.new.updated_at}
            for each in changes
            if each.action
        ]
        _, created, swapped, *_ = await self._database.commit(
            [
                stored_files.insertion([change.files for change in changes if change.files]),
                creation([change.new for change in changes if not change.old]),
                _swap([(each.old, _without_secrets(each.new)) for each in changes if each.old]),
                OPEN_INVOCATION.of(list(map(asdict, openings.values()))),
                RECORD.of(actions),
            ]
        )
        # Someone else may have asked for a cancel since the run was read.
        to_cancel = {run_id: bool(cancel) for run_id, cancel in created + swapped}
        for run_id, batch in openings.items():
            if run_id in to_cancel:
                self._shipper.push(batch)
        return [
            replace(run, cancel_requested=to_cancel[run.id]) if run.id in to_cancel else None
            for run in (change.new for change in changes)
        ]


def _without_secrets(run: Run) -> Run:
    """A sub-run's message and inputs come from outputs. Its parent gives them anew each time."""
    if not run.parent_id:
        return run
    message, inputs = mask(run.request.message), mask_within(run.request.inputs)
    return replace(run, request=replace(run.request, message=message, inputs=inputs))


def _stored(run: Run, field: str) -> object:
    value = getattr(run, field)
    is_nested = isinstance(value, msgspec.Struct | tuple)
    return msgspec.json.encode(value).decode() if is_nested else value


def _create(given: Given, insert: Insert) -> Any:
    statement = insert_all(runs, given, insert).on_conflict_do_nothing()
    return statement.returning(runs.c.id, runs.c.cancel_requested)


# The columns that are no fields of a run, such as `pruned`, begin as false.
_FLAGS = {c.key: False for c in runs.c if c.key not in _FIELDS and isinstance(c.type, Boolean)}
_CREATED = [*_FIELDS, *_FLAGS, "search_text"]
_CREATE = Template([column(key, runs.c[key].type) for key in _CREATED], _create)


def creation(new: Sequence[Run]) -> Statement:
    """Leaves out a run whose id or idempotency key is taken."""
    # One order for all executors, so that their transactions cannot deadlock.
    ordered = sorted(new, key=lambda run: run.idempotency_key or run.id)
    return _CREATE.of([_new_row(_without_secrets(run)) for run in ordered])


def _new_row(run: Run) -> dict[str, object]:
    fields = {field: _stored(run, field) for field in _FIELDS}
    return {**fields, **_FLAGS, "search_text": search_text(run)}


def _swap(pairs: Sequence[tuple[Run, Run]]) -> Statement:
    """Stores what differs in each new run, unless its status or invocation has moved on."""
    differs = {f for old, new in pairs for f in _FIELDS if getattr(old, f) != getattr(new, f)}
    fields = tuple(sorted(differs | {"status"}))
    rows = []
    for old, new in sorted(pairs, key=lambda pair: pair[0].id):
        row = {f"old_{field}": getattr(old, field) for field in _COMPARED}
        for field in fields:
            row[f"sets_{field}"] = is_set = getattr(old, field) != getattr(new, field)
            row[f"new_{field}"] = _stored(new, field) if is_set else None
        rows.append(row)
    return _swap_template(fields).of(rows)


@cache
def _swap_template(fields: tuple[str, ...]) -> Template:
    def build(given: Given, _insert: Insert) -> Any:
        unmoved = [runs.c[field] == given[f"old_{field}"] for field in _COMPARED]
        values = {
            field: case((given[f"sets_{field}"], given[f"new_{field}"]), else_=runs.c[field])
            for field in fields
        }
        statement = update(runs).where(*unmoved).values(values)
        return statement.returning(runs.c.id, runs.c.cancel_requested)

    columns = [column(f"old_{field}", runs.c[field].type) for field in _COMPARED]
    for field in fields:
        columns += [column(f"sets_{field}", Boolean), column(f"new_{field}", runs.c[field].type)]
    return Template(columns, build)
