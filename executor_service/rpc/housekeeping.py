"""Frees the space that old runs take. What they spent stays in the ledger."""

import asyncio
import math
import time
from functools import partial
from pathlib import Path

from executor_service.delivery.ledger import Ledger
from executor_service.graph.text import sendable
from executor_service.launchers.folders import RunFolders
from executor_service.launchers.interface import Launcher
from executor_service.lifecycle.run import Run
from executor_service.rpc.pruning import Pruner
from executor_service.store import retention, runs
from executor_service.workspaces import cleaning
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit import reserve
from service_kit.database import Database
from service_kit.errors import FailedPrecondition, InvalidArgument, Unavailable
from service_kit.paging import decode_page_token, encode_page_token
from service_kit.shrinking import shrink

_MOST_PROBLEMS = 100


async def prune_runs(
    database: Database, ledger: Ledger, data_dir: Path, request: api.PruneRunsRequest
) -> api.PruneRunsResponse:
    before, after, response = _ended_before(request), 0, api.PruneRunsResponse()
    pruner = Pruner(database, ledger, data_dir, await database.read(retention.kept_sessions))
    spared = await database.read(retention.read_by_forks, before)
    while found := await database.read(retention.due, "pruned", before, after, spared):
        # Newest first, since Codex keeps a session for as long as a fork's needs it.
        run_ids, after = list(found.values())[::-1], max(found)
        if request.dry_run:
            response.pruned_runs += len(run_ids)
            continue
        await asyncio.to_thread(reserve.release, data_dir)
        await ledger.prune_outputs(run_ids)
        done = []
        for run_id in run_ids:
            try:
                pruned = await pruner.prune(run_id)
            except FailedPrecondition as error:
                if len(response.problems) < _MOST_PROBLEMS:
                    response.problems.append(sendable(str(error)))
                continue
            if not pruned.session_kept:
                done.append(run_id)
            # A run that is looked at again only for its kept session has been counted before.
            response.pruned_runs += pruned.had_folder or not pruned.session_kept
        await database.write(retention.mark_done, "pruned", done)
    if not request.dry_run:
        for shrink_one in (partial(shrink, database), ledger.shrink):
            try:
                await shrink_one()
            except Unavailable as error:
                response.problems.append(sendable(f"cannot shrink a database: {error}"))
    return response


async def clean_workspaces(
    database: Database,
    launcher: Launcher,
    data_dir: Path,
    request: api.CleanWorkspacesRequest,
    only: Run | None,
) -> api.CleanWorkspacesResponse:
    response, done = api.CleanWorkspacesResponse(), []
    if only:
        run_ids = await _tree_to_clean(database, only)
    elif request.force:
        raise InvalidArgument("`force` discards work, so it needs a `run_id`")
    else:
        (after,) = decode_page_token(request.page_token, int) or (0,)
        found = await database.read(retention.due, "cleaned", _ended_before(request), after)
        run_ids = list(found.values())
        if len(found) == retention.RUNS_AT_ONCE:
            response.next_page_token = encode_page_token(max(found))
    for run_id in run_ids:
        run, kept = await database.read(runs.find, run_id), ""
        if run.workspace and (folder := cleaning.removable_folder(run.workspace)):
            async with launcher.open(run) as host:
                how = (request.force, request.dry_run)
                kept = await host.errands.clean(run.workspace, folder, *how)
            response.workspaces.add(run_id=run_id, directory=str(folder), kept_because=kept)
        if not (kept or request.dry_run):
            await asyncio.to_thread(RunFolders.of(data_dir, run).remove_snapshots)
            done.append(run_id)
    await database.write(retention.mark_done, "cleaned", done)
    return response


async def _tree_to_clean(database: Database, run: Run) -> list[str]:
    """Sub-runs first, since their worktrees may depend on their parent's clone."""
    if not await database.read(retention.is_over, run.id):
        raise FailedPrecondition(
            f"run {run.root_id} can still go on, and needs its workspace; to give it up, "
            f"`runtally cancel --abandon {run.root_id[:8]}`"
        )
    return (await database.read(runs.tree, run))[::-1]


def _ended_before(request: api.PruneRunsRequest | api.CleanWorkspacesRequest) -> float:
    if not request.HasField("older_than_days") or not 0 <= request.older_than_days < math.inf:
        raise InvalidArgument("older_than_days is required, as a number from 0 up")
    return time.time() - request.older_than_days * 86400
