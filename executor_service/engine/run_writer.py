"""Creates runs and changes their status. Writes that arrive together share a transaction."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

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


def apply_changes(
    connection: Connection, database: Database, changes: Sequence[Change]
) -> list[Run | None]:
    """Each run as stored, or None if it lost a race.

    The event that opens an invocation is written here, so that none is ever without one.
    """
    stored_files.keep(connection, database, [change.files for change in changes if change.files])
    new = [change.new for change in changes if change.old is None]
    inserted = runs.insert(connection, database, new) if new else set()
    results, parcels = [], []
    for change in changes:
        if change.old:
            run = runs.swap(connection, change.old, change.new)
        else:
            run = change.new if change.new.id in inserted else None
        results.append(run)
        if run and change.begins_invocation:
            parcels.append(opening_parcel(run))
    outbox.add(connection, parcels)
    return results


class RunWriter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: list[tuple[Change, asyncio.Future[Run | None]]] = []
        self._writing: asyncio.Task[None] | None = None

    def write(self, change: Change) -> asyncio.Future[Run | None]:
        """Resolves to the run as stored, or to None if it had changed or existed already."""
        answer: asyncio.Future[Run | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((change, answer))
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write_waiting())
        return answer

    async def _write_waiting(self) -> None:
        while self._waiting:
            # One order for all executors, so that their transactions cannot deadlock.
            batch, self._waiting = sorted(self._waiting, key=lambda entry: entry[0].new.id), []
            changes = [change for change, _ in batch]
            try:
                results = await self._database.write(apply_changes, self._database, changes)
            except Exception as error:
                for _, answer in batch:
                    if not answer.done():
                        answer.set_exception(error)
                continue
            for (_, answer), run in zip(batch, results, strict=True):
                if not answer.done():
                    answer.set_result(run)
