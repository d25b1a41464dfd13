"""Frees the space that old runs take. What they spent stays in the ledger."""

import asyncio
import math
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from executor_service.delivery.ledger import Ledger
from executor_service.engine.folders import RunFolders
from executor_service.store import retention, runs
from executor_service.workspaces import cleaning
from executor_service.workspaces.model import Workspace
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.database import Database
from service_kit.errors import FailedPrecondition, InvalidArgument
from service_kit.paging import decode_page_token, encode_page_token


async def prune_runs(
    database: Database, ledger: Ledger, data_dir: Path, request: api.PruneRunsRequest
) -> api.PruneRunsResponse:
    before, after, pruned = _ended_before(request), 0, 0
    while found := await database.read(retention.due, "pruned", before, after):
        run_ids, after = list(found.values()), max(found)
        pruned += len(run_ids)
        if not request.dry_run:
            await ledger.prune_outputs(run_ids)
            await asyncio.to_thread(_remove_folders, data_dir, run_ids)
            await database.write(retention.mark_done, "pruned", run_ids)
    return api.PruneRunsResponse(pruned_runs=pruned)


async def clean_workspaces(
    database: Database, request: api.CleanWorkspacesRequest
) -> api.CleanWorkspacesResponse:
    (after,) = decode_page_token(request.page_token, int) or (0,)
    found = await database.read(retention.due, "cleaned", _ended_before(request), after)
    response, done = api.CleanWorkspacesResponse(), []
    for run_id in found.values():
        place = (await database.read(runs.find, run_id)).place
        kept = ""
        if place and (folder := cleaning.removable_folder(place)):
            kept = await _clean(place, folder, request.dry_run)
            response.workspaces.add(run_id=run_id, directory=str(folder), kept_because=kept)
        if not (kept or request.dry_run):
            done.append(run_id)
    await database.write(retention.mark_done, "cleaned", done)
    if len(found) == retention.RUNS_AT_ONCE:
        response.next_page_token = encode_page_token(max(found))
    return response


async def _clean(place: Workspace, folder: Path, dry_run: bool) -> str:
    try:
        kept = await cleaning.reason_to_keep(place, folder)
        if not (kept or dry_run):
            await cleaning.remove(place, folder)
    except (FailedPrecondition, OSError) as error:
        return str(error)
    return kept


def _ended_before(request: api.PruneRunsRequest | api.CleanWorkspacesRequest) -> float:
    if not request.HasField("older_than_days") or not 0 <= request.older_than_days < math.inf:
        raise InvalidArgument("older_than_days is required, as a number from 0 up")
    return time.time() - request.older_than_days * 86400


def _remove_folders(data_dir: Path, run_ids: Sequence[str]) -> None:
    for run_id in run_ids:
        shutil.rmtree(RunFolders(data_dir, run_id).root, ignore_errors=True)
