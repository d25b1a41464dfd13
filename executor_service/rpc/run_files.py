"""The RPCs that read what a run has left on the executor's disk: its changes and artifacts."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path

from executor_service.engine.folders import RunFolders
from executor_service.graph.text import sendable
from executor_service.lifecycle.run import UNDER_WAY, Run
from executor_service.workspaces import changes
from executor_service.workspaces.git import GitFailed
from executor_service.workspaces.model import WorkspaceKind
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.errors import FailedPrecondition, NotFound
from service_kit.masking import mask

MOST_FILES = 10_000
_PART_BYTES = 1024 * 1024


async def read_changes(
    run: Run, folders: RunFolders, request: api.ReadChangesRequest
) -> AsyncIterator[api.ReadChangesResponse]:
    store, workspace = folders.snapshots(run.workspace), run.workspace
    if store is None or workspace is None:
        raise FailedPrecondition(f"run {run.id} works in no git checkout, so it has no diff")
    summary = api.Changes()
    if request.node_id:
        spans, beside = await changes.spans_of_node(store, request.node_id)
        summary.nodes_beside.extend(beside)
    else:
        spans = [await changes.span_of_run(store, workspace, run.status in UNDER_WAY)]
        if workspace.kind in (WorkspaceKind.WORKTREE, WorkspaceKind.CLONE):
            with suppress(GitFailed):  # The worktree is gone.
                commits, uncommitted = await changes.branch_state(workspace)
                summary.commits.extend(sendable(mask(commit)) for commit in commits)
                summary.uncommitted_files = len(uncommitted)
    files = await changes.changed_files(store, spans)
    summary.changed_files = len(files)
    summary.added_lines = sum(file.added for file in files)
    summary.removed_lines = sum(file.removed for file in files)
    for file in files[:MOST_FILES]:
        summary.files.add(
            path=sendable(file.path),
            added_lines=file.added,
            removed_lines=file.removed,
            binary=file.is_binary,
            renamed_from="" if file.old_path == file.path else sendable(file.old_path),
        )
    yield api.ReadChangesResponse(summary=summary)
    for span in () if request.summary_only else spans:
        patch = os.fsencode(mask(await changes.patch(store, span, request.binary)))
        for start in range(0, len(patch), _PART_BYTES):
            yield api.ReadChangesResponse(patch=patch[start : start + _PART_BYTES])


def read_artifacts(
    folders: RunFolders, request: api.ReadArtifactsRequest
) -> Iterator[api.ReadArtifactsResponse]:
    """It blocks. Links are left out, since a node may point them at any file of the executor."""
    root = folders.artifacts_path
    wanted, found = Path(request.path).parts, False
    for folder, below, names in os.walk(root) if not root.is_symlink() else ():
        below.sort()
        for name in sorted(names):
            file = Path(folder, name)
            relative = file.relative_to(root)
            if relative.parts[: len(wanted)] == wanted and file.is_file() and not file.is_symlink():
                found = True
                yield from _parts_of(file, sendable(str(relative)), request.names_only)
    if wanted and not found:
        raise NotFound(f"run {folders.run_id} has no artifact {request.path[:200]!r}")


def _parts_of(file: Path, path: str, names_only: bool) -> Iterator[api.ReadArtifactsResponse]:
    yield api.ReadArtifactsResponse(path=path, size_bytes=file.stat().st_size)
    if not names_only:
        with file.open("rb") as opened:
            while content := opened.read(_PART_BYTES):
                yield api.ReadArtifactsResponse(content=content)
