"""Removes what one run has left on the executor's disk: its folder, and its agents' sessions."""

import asyncio
from pathlib import Path

from msgspec import Struct

from executor_service.delivery.ledger import Ledger
from executor_service.engine.loading import WorkflowCache
from executor_service.launchers.folders import RunFolders
from executor_service.lifecycle.run import Run
from executor_service.providers.stored_sessions import remove_copies, remove_sessions
from executor_service.store import runs
from executor_service.workspaces.variables import load_variables
from service_kit.database import Database
from service_kit.errors import FailedPrecondition


class Pruned(Struct, frozen=True):
    had_folder: bool
    # `persist_session` still uses one of its sessions, which a later prune may be able to remove.
    session_kept: bool


class Pruner:
    def __init__(
        self, database: Database, ledger: Ledger, data_dir: Path, kept_sessions: set[str]
    ) -> None:
        self._database = database
        self._ledger = ledger
        self._data_dir = data_dir
        self._kept_sessions = kept_sessions
        self._workflows = WorkflowCache(database)

    async def prune(self, run_id: str) -> Pruned:
        """Raises FailedPrecondition for what it cannot remove."""
        run = await self._database.read(runs.find, run_id)
        folders = RunFolders.of(self._data_dir, run)
        had_folder = await asyncio.to_thread(folders.root.exists)
        session_kept = await self._remove_sessions(run, folders.shared_sessions)
        try:
            await asyncio.to_thread(folders.remove)
        except OSError as error:
            reason = error.strerror or error
            raise FailedPrecondition(f"cannot remove all of {folders.root}: {reason}") from None
        return Pruned(had_folder, session_kept)

    async def _remove_sessions(self, run: Run, shared_dir: Path) -> bool:
        """A top-level run's calls include its sub-runs'. Returns whether any session is kept."""
        if run.parent_id or run.workspace is None:
            return False
        ids = {call.session_id for call in await self._ledger.calls(run.id) if call.session_id}
        if not ids:
            return False
        kept = ids & self._kept_sessions
        try:
            if run.request.pod_folder:
                # The agents' homes went with the pod.
                await asyncio.to_thread(remove_copies, ids - kept, shared_dir)
            else:
                # The run's variables may say where the agents keep their files.
                env = await load_variables(run.request.workspace)
                env |= await self._workflows.env_of(run)
                await asyncio.to_thread(remove_sessions, ids - kept, env, shared_dir)
        except OSError as error:
            raise FailedPrecondition(f"cannot remove a session of run {run.id}: {error}") from None
        return bool(kept)
