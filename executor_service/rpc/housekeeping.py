"""Frees the space that old runs take. What they spent stays in the ledger."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from executor_service.engine.folders import RunFolders
from executor_service.engine.plant import Plant
from executor_service.store import retention, runs
from executor_service.store.run import Place
from executor_service.workspaces import cleaning
from runtally_api.executor.v1.executor_pb2 import CleanedWorkspace
from service_kit.errors import FailedPrecondition, InvalidArgument


async def prune_runs(plant: Plant, older_than_days: float, dry_run: bool) -> int:
    pruned = 0
    async for run_ids in _due(plant, "pruned", older_than_days):
        pruned += len(run_ids)
        if not dry_run:
            await plant.ledger.prune_outputs(run_ids)
            await asyncio.to_thread(_remove_folders, plant.settings.data_dir, run_ids)
            await plant.database.write(retention.mark_done, "pruned", run_ids)
    return pruned


async def clean_workspaces(
    plant: Plant, older_than_days: float, dry_run: bool
) -> list[CleanedWorkspace]:
    report = []
    async for run_ids in _due(plant, "cleaned", older_than_days):
        done = []
        for run_id in run_ids:
            place = (await plant.database.read(runs.find, run_id)).place
            kept = ""
            if place and (folder := cleaning.removable_folder(place)):
                kept = await _clean(place, folder, dry_run)
                report.append(
                    CleanedWorkspace(run_id=run_id, directory=str(folder), kept_because=kept)
                )
            if not (kept or dry_run):
                done.append(run_id)
        await plant.database.write(retention.mark_done, "cleaned", done)
    return report


async def _clean(place: Place, folder: Path, dry_run: bool) -> str:
    try:
        kept = await cleaning.reason_to_keep(place, folder)
        if not (kept or dry_run):
            await cleaning.remove(place, folder)
    except (FailedPrecondition, OSError) as error:
        return str(error)
    return kept


async def _due(plant: Plant, chore: retention.Chore, days: float) -> AsyncIterator[list[str]]:
    if not 0 <= days < float("inf"):
        raise InvalidArgument(f"older_than_days is {days}; give a number from 0 up")
    before, after = time.time() - days * 86400, 0
    while found := await plant.database.read(retention.due, chore, before, after):
        yield list(found.values())
        after = max(found)


def _remove_folders(data_dir: Path, run_ids: Sequence[str]) -> None:
    for run_id in run_ids:
        shutil.rmtree(RunFolders(data_dir, run_id).root, ignore_errors=True)
