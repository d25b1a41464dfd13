"""The RPCs that read what a run has left on disk: its changes and artifacts."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from executor_service.graph.text import sendable
from executor_service.launchers.folders import RunFolders
from executor_service.launchers.interface import Launcher
from executor_service.lifecycle.run import UNDER_WAY, Run
from executor_service.processes.node_files import open_node_file
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.errors import FailedPrecondition, NotFound

_PART_BYTES = 1024 * 1024
_SUMMARY_BYTES = 4 * 1024 * 1024


async def read_changes(
    run: Run,
    top: Run,
    env: Mapping[str, str],
    launcher: Launcher,
    folders: RunFolders,
    request: api.ReadChangesRequest,
) -> AsyncGenerator[api.ReadChangesResponse]:
    """`env` is that of the top-level run's config."""
    if not ((workspace := run.workspace) and workspace.checkout):
        raise FailedPrecondition(f"run {run.id} works in no git checkout, so it has no diff")
    node_id, is_under_way = request.node_id, run.status in UNDER_WAY
    may_be_kept = run.request.pod_folder and request.summary_only and not (node_id or is_under_way)
    if may_be_kept and (kept := await asyncio.to_thread(_last_summary, folders)):
        yield api.ReadChangesResponse(summary=kept)
        return
    async with launcher.open(run) as host:
        errands = host.errands
        await errands.learn_secrets(top.request.workspace, env)
        summary, spans = await errands.summarise_changes(folders, workspace, node_id, is_under_way)
        yield api.ReadChangesResponse(summary=summary)
        for span in () if request.summary_only else spans:
            patch = await errands.read_patch(folders, workspace.checkout, span, request.binary)
            for start in range(0, len(patch), _PART_BYTES):
                yield api.ReadChangesResponse(patch=patch[start : start + _PART_BYTES])


def _last_summary(folders: RunFolders) -> api.Changes | None:
    if file := open_node_file(folders.root, folders.last_summary):
        with file, suppress(DecodeError):
            return api.Changes.FromString(file.read(_SUMMARY_BYTES))
    return None


def read_artifacts(
    folders: RunFolders, request: api.ReadArtifactsRequest
) -> Iterator[api.ReadArtifactsResponse]:
    """It blocks. Links are left out."""
    root = folders.artifacts_path
    wanted, found = Path(request.path).parts, False
    for path in _paths_in(root):
        relative = path.relative_to(root)
        if relative.parts[: len(wanted)] == wanted and (file := open_node_file(folders.root, path)):
            with file:
                found, size = True, os.fstat(file.fileno()).st_size
                yield api.ReadArtifactsResponse(path=sendable(str(relative)), size_bytes=size)
                while not request.names_only and (content := file.read(_PART_BYTES)):
                    yield api.ReadArtifactsResponse(content=content)
    if wanted and not found:
        raise NotFound(f"run {folders.run_id} has no artifact {request.path[:200]!r}")


def _paths_in(root: Path) -> Iterator[Path]:
    is_linked = root.is_symlink() or root.parent.is_symlink()
    for folder, below, names in () if is_linked else os.walk(root):
        below.sort()
        yield from (Path(folder, name) for name in sorted(names))
