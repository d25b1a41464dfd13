"""The statements that create and change runs. Each change is one compare-and-set."""

import msgspec

from executor_service.lifecycle.run import Run
from executor_service.store.statements import Statement, insert_sql
from executor_service.store.tables import runs as _runs

_FIELDS = Run.__struct_fields__
_INSERT = insert_sql(_runs.name, [*[_runs.c[n].name for n in _FIELDS], "pruned", "cleaned"])


def _stored(run: Run, name: str) -> object:
    value = getattr(run, name)
    return (
        msgspec.json.encode(value).decode() if isinstance(value, msgspec.Struct | tuple) else value
    )


def insertion(run: Run) -> Statement:
    """Writes nothing if its id or idempotency key is taken."""
    return Statement(_INSERT, [*[_stored(run, name) for name in _FIELDS], False, False])


def swap(old: Run, new: Run) -> Statement:
    """Stores what differs in `new`, unless the run's status or invocation has moved on.

    Returns whether the run is to be cancelled, which someone else may have asked for since.
    """
    names = [n for n in _FIELDS if n == "status" or getattr(new, n) != getattr(old, n)]
    return Statement(
        f"UPDATE {_runs.name} SET {' = ?, '.join(_runs.c[n].name for n in names)} = ? "
        "WHERE id = ? AND status = ? AND invocation = ? RETURNING cancel_requested",
        [*[_stored(new, name) for name in names], old.id, old.status, old.invocation],
    )
