"""Creates runs and changes their status. Writes that arrive together share a transaction."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from sqlalchemy import Connection

from executor_service.delivery.batching import Batcher
from executor_service.delivery.events import invocation_started
from executor_service.delivery.journal import parcel_of
from executor_service.delivery.shipper import Shipper
from executor_service.lifecycle.run import Run
from executor_service.store import files as stored_files
from executor_service.store import outbox, run_writes
from executor_service.store.committing import committing_to
from executor_service.store.files import Files
from executor_service.store.outbox import Parcel
from executor_service.store.statements import Written, run_in
from service_kit.database import Database


@dataclass(frozen=True, slots=True)
class Change:
    # None creates the run.
    old: Run | None
    new: Run
    files: Files | None = None

    @property
    def begins_invocation(self) -> bool:
        return self.new.invocation > (self.old.invocation if self.old else 0)


def opening_parcel(run: Run) -> Parcel:
    return parcel_of([invocation_started(run)])


class _Transaction:
    """The event that opens an invocation is written with its claim, so that none is without one."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self._changes = changes
        self.statements = stored_files.insertions([each.files for each in changes if each.files])
        self._positions = [0] * len(changes)
        # One order for all executors, so that their transactions cannot deadlock.
        for index, change in sorted(enumerate(changes), key=_lock_order):
            old, new = change.old, change.new
            self._positions[index] = len(self.statements)
            self.statements.append(run_writes.swap(old, new) if old else run_writes.insertion(new))
            if change.begins_invocation:
                self.statements.append(outbox.opening(opening_parcel(new), new))

    def outcomes(self, results: Sequence[Written]) -> list[Run | None]:
        """Each run as stored, or None if it lost a race."""
        stored: list[Run | None] = []
        for change, position in zip(self._changes, self._positions, strict=True):
            rows, to_cancel = results[position]
            run = replace(change.new, cancel_requested=to_cancel) if change.old else change.new
            stored.append(run if rows else None)
        return stored


def _lock_order(entry: tuple[int, Change]) -> tuple[bool, str]:
    old, new = entry[1].old, entry[1].new
    return (True, new.id) if old else (False, new.idempotency_key or new.id)


def apply_changes(connection: Connection, changes: Sequence[Change]) -> list[Run | None]:
    """Like `RunWriter.write`, as part of a larger transaction."""
    transaction = _Transaction(changes)
    return transaction.outcomes(run_in(connection, transaction.statements))


class RunWriter:
    def __init__(self, database: Database, shipper: Shipper) -> None:
        self._shipper = shipper
        self._connection = committing_to(database)
        self._changes = Batcher(self._commit, 500)

    def write(self, change: Change) -> Awaitable[Run | None]:
        """Resolves to the run as stored, or to None if it had changed or existed already."""
        return self._changes.submit(change)

    async def close(self) -> None:
        await self._changes.stop()
        await self._connection.close()

    async def _commit(self, changes: list[Change]) -> list[Run | None]:
        transaction = _Transaction(changes)
        stored = transaction.outcomes(await self._connection.commit(transaction.statements))
        for change, run in zip(changes, stored, strict=True):
            if run and change.begins_invocation:
                self._shipper.push(opening_parcel(run))
        return stored
