"""Creates runs and changes their status. Writes that arrive together share a transaction."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from executor_service.delivery.batching import Batcher
from executor_service.delivery.events import invocation_started
from executor_service.delivery.journal import parcel_of
from executor_service.store import files as stored_files
from executor_service.store import outbox, runs
from executor_service.store.files import Files
from executor_service.store.outbox import Parcel
from executor_service.store.run import Run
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


def apply_changes(connection: Connection, changes: Sequence[Change]) -> list[Run | None]:
    """Each run as stored, or None if it lost a race.

    The event that opens an invocation is written here, so that none is ever without one.
    """
    stored_files.keep(connection, [change.files for change in changes if change.files])
    new = [change.new for change in changes if change.old is None]
    inserted = runs.insert(connection, new)
    results: list[Run | None] = [None] * len(changes)
    parcels = []
    # One order for all executors, so that their transactions cannot deadlock.
    for index, change in sorted(enumerate(changes), key=lambda entry: entry[1].new.id):
        if change.old:
            results[index] = runs.swap(connection, change.old, change.new)
        elif change.new.id in inserted:
            results[index] = change.new
        if results[index] and change.begins_invocation:
            parcels.append(opening_parcel(change.new))
    outbox.add(connection, parcels)
    return results


class RunWriter:
    def __init__(self, database: Database) -> None:
        self._changes: Batcher[Change, Run | None] = Batcher(
            lambda changes: database.write(apply_changes, changes), 500
        )

    def write(self, change: Change) -> Awaitable[Run | None]:
        """Resolves to the run as stored, or to None if it had changed or existed already."""
        return self._changes.submit(change)
