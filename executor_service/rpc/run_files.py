"""The RPCs that read what a run has left on disk: its changes and artifacts."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from executor_service.graph.text import sendable
from executor_service.launchers.errands import Errands
from executor_service.launchers.folders import RunFolders
from executor_service.lifecycle.run import UNDER_WAY, Run
from executor_service.processes.node_files import open_node_file
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.errors import FailedPrecondition, NotFound

_PART_BYTES = 1024 * 1024


async def read_changes(
    run: Run,
    top: Run,
    env: Mapping[str, str],
    errands: Errands,
    folders: RunFolders,
    request: api.ReadChangesRequest,
) -> AsyncIterator[api.ReadChangesResponse]:
    """`env` is that of the top-level run's config."""
    if not ((place := run.workspace) and place.checkout):
        raise FailedPrecondition(f"run {run.id} works in no git checkout, so it has no diff")
    await errands.learn_secrets(top.request.workspace, env)
    is_under_way = run.status in UNDER_WAY
    summary, spans = await errands.summarise_changes(folders, place, request.node_id, is_under_way)
    yield api.ReadChangesResponse(summary=summary)
    for span in () if request.summary_only else spans:
        patch = await errands.read_patch(folders, place.checkout, span, request.binary)
        for start in range(0, len(patch), _PART_BYTES):
            yield api.ReadChangesResponse(patch=patch[start : start + _PART_BYTES])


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
