"""Everything besides nodes that runs git in a run's folders, or follows the paths in them.

A node can leave hooks, filters and links there, so this is done where the nodes run. A pod is sent
these calls, so their arguments and results must be types that msgspec can encode.
"""

import asyncio
import os
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct

from executor_service.launchers import diffs
from executor_service.launchers.folders import RunFolders
from executor_service.processes.usage_file import read_usage_file
from executor_service.providers import get_provider
from executor_service.workspaces import changes, cleaning, forking
from executor_service.workspaces.branches import IsOver
from executor_service.workspaces.model import Workspace, WorkspaceKind, WorkspaceRequest
from executor_service.workspaces.preparing import Placement, prepare
from executor_service.workspaces.snapshots import Mark, Snapshot, SnapshotStore
from executor_service.workspaces.variables import load_variables
from runtally_api.accounting.v1.events_pb2 import Usage
from runtally_api.executor.v1.executor_pb2 import Changes
from service_kit.errors import FailedPrecondition
from service_kit.masking import hide_variables, mask


class LeftBehind(Struct, frozen=True):
    """Usage that an attempt wrote down, and its executor did not live to read."""

    attempt: int
    responses: list[Usage]
    session_id: str = ""


class Errands:
    def __init__(self, is_over: IsOver) -> None:
        self._is_over = is_over
        self._stores: dict[str, SnapshotStore] = {}

    async def prepare(
        self, folders: RunFolders, request: WorkspaceRequest, placement: Placement
    ) -> Workspace:
        return await prepare(folders.data_dir, folders.run_id, request, placement, self._is_over)

    async def load_driver(self, provider: str) -> None:
        try:
            await asyncio.to_thread(get_provider(provider).load_driver)
        except ImportError:
            return  # The call itself says what to install.

    async def write_typed_output(
        self, folders: RunFolders, node_id: str, output_type: str, output: str
    ) -> None:
        await asyncio.to_thread(folders.write_typed_output, node_id, output_type, mask(output))

    async def read_left_behind(
        self, folders: RunFolders, node_id: str, iteration: str, invocation: int
    ) -> list[LeftBehind]:
        from executor_service.providers.left_behind import read_left_behind

        found, find = [], partial(folders.left_behind, node_id, iteration, invocation)
        for attempt, path in (await asyncio.to_thread(find, "scratch")).items():
            session_id, responses = await asyncio.to_thread(read_left_behind, path)
            if session_id:
                found.append(LeftBehind(attempt, responses, session_id))
        for attempt, path in (await asyncio.to_thread(find, "usage")).items():
            if responses := await read_usage_file(path):
                found.append(LeftBehind(attempt, responses))
        return found

    async def remove_scratch(self, folders: RunFolders) -> None:
        """The private folders of agents that were killed. Call while none of the run's is alive."""

        def remove() -> None:
            attempts = folders.root / "attempts"
            for path in (*attempts.glob("*.scratch"), *attempts.glob("*.program")):
                shutil.rmtree(path, ignore_errors=True)

        await asyncio.to_thread(remove)

    async def take_snapshot(self, folders: RunFolders, checkout: str) -> Snapshot:
        return await self._store(folders, checkout).take()

    async def add_mark(self, folders: RunFolders, checkout: str, mark: Mark) -> None:
        await asyncio.to_thread(self._store(folders, checkout).add, mark)

    async def read_marks(self, folders: RunFolders, checkout: str) -> list[Mark]:
        return await asyncio.to_thread(self._store(folders, checkout).marks)

    async def learn_secrets(self, request: WorkspaceRequest, env: Mapping[str, str]) -> None:
        """This process may never have run the run. `env` is that of its config."""
        hide_variables({**await load_variables(request), **env})

    async def summarise_changes(
        self, folders: RunFolders, workspace: Workspace, node_id: str, is_under_way: bool
    ) -> tuple[Changes, list[changes.Span]]:
        store = self._store(folders, workspace.checkout)
        return await diffs.summarise(store, workspace, node_id, is_under_way)

    async def read_patch(
        self, folders: RunFolders, checkout: str, span: changes.Span, binary: bool
    ) -> bytes:
        return os.fsencode(mask(await changes.patch(self._store(folders, checkout), span, binary)))

    async def fork(
        self,
        original: RunFolders,
        source: Workspace,
        start: Snapshot | None,
        fork: RunFolders,
        placement: Placement,
    ) -> tuple[Workspace, list[str]]:
        """The fork's workspace, and warnings. Outside git there is no `start`."""
        if start:
            store = self._store(original, source.checkout)
            made = await forking.fork_checkout(
                fork.data_dir, fork.run_id, source, store, start, placement
            )
            await forking.restore_artifacts(store, start, fork.artifacts_path)
            return made
        artifacts = (original.artifacts_path, fork.artifacts_path)
        workspace = await asyncio.to_thread(
            forking.fork_without_git, fork.data_dir, fork.run_id, source, artifacts
        )
        how = "a copy of its files" if source.kind is WorkspaceKind.OWN else "the same directory"
        return workspace, [f"the run is not in a git checkout, so the fork gets {how} as it is now"]

    async def clean(self, workspace: Workspace, folder: Path, force: bool, dry_run: bool) -> str:
        """Remove the folder that a run made, or say why it is kept."""
        try:
            find_reason = cleaning.reason_not_to_force if force else cleaning.reason_to_keep
            kept = await find_reason(workspace, folder)
            if not (kept or dry_run):
                await cleaning.remove(workspace, folder, force)
        except (FailedPrecondition, OSError) as error:
            return str(error)
        return kept

    def _store(self, folders: RunFolders, checkout: str) -> SnapshotStore:
        """Kept, since a store looks its repository up only once."""
        return self._stores.setdefault(folders.run_id, SnapshotStore(folders.root, Path(checkout)))
