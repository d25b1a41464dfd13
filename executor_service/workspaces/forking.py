"""Makes a fork's workspace and artifacts as the original's were when one of its nodes began."""

import asyncio
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from executor_service.graph.text import sendable
from executor_service.workspaces.branches import is_never_over
from executor_service.workspaces.copying import mirror
from executor_service.workspaces.git import git
from executor_service.workspaces.model import Workspace, WorkspaceKind, WorkspaceRequest
from executor_service.workspaces.preparing import Placement, own_folder, prepare
from executor_service.workspaces.snapshots import Snapshot, SnapshotStore
from service_kit.errors import FailedPrecondition
from service_kit.home import private_dir


async def fork_checkout(
    data_dir: Path,
    run_id: str,
    original: Workspace,
    store: SnapshotStore,
    snapshot: Snapshot,
    workflow: Placement,
) -> tuple[Workspace, list[str]]:
    """A worktree on a branch of its own, with the same commits and uncommitted files; warnings."""
    if not snapshot.head:
        raise FailedPrecondition(
            "the repository had no commit then, so a fork can have no worktree"
        )
    request = WorkspaceRequest(
        original.directory, False, "", snapshot.head, "", original.base_branch
    )
    workspace = await prepare(data_dir, run_id, request, workflow, is_never_over)
    checkout = Path(workspace.checkout)
    borrowing = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": str(store.folder / "objects")}
    await git(checkout, "read-tree", "--reset", "-u", snapshot.tree, env=borrowing)
    await git(checkout, "reset", "--quiet", env=borrowing)
    warnings = []
    if original.kind is not WorkspaceKind.SHARED:
        warnings = await _copy_ignored(store.checkout, checkout, snapshot.at)
    workspace = replace(
        workspace,
        start_ref=original.start_ref,
        start_commit=original.start_commit,
        state_key=original.state_key,
    )
    return workspace, warnings


async def restore_artifacts(store: SnapshotStore, snapshot: Snapshot, artifacts: Path) -> None:
    await asyncio.to_thread(private_dir, artifacts)
    if snapshot.artifacts:
        with TemporaryDirectory(prefix="runtally-") as scratch:
            env = {"GIT_DIR": str(store.folder), "GIT_WORK_TREE": str(artifacts)}
            env["GIT_INDEX_FILE"] = f"{scratch}/index"
            await git(artifacts, "read-tree", "--reset", "-u", snapshot.artifacts, env=env)


def fork_without_git(
    data_dir: Path, run_id: str, original: Workspace, artifacts: tuple[Path, Path]
) -> Workspace:
    """There are no snapshots, so it takes the files as they are now. This may block."""
    copies, workspace = [artifacts], replace(original, had_directory=False, had_artifacts=False)
    if original.kind is WorkspaceKind.OWN:
        workspace = replace(workspace, directory=str(own_folder(data_dir, run_id)))
        copies.append((Path(original.directory), Path(workspace.directory)))
    for source, target in copies:
        private_dir(target)
        if source.is_dir():
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    return workspace


async def _copy_ignored(source: Path, target: Path, before: float) -> list[str]:
    """Snapshots leave out what git ignores, such as the packages that an earlier node installed."""
    listing = await git(source, "ls-files", "-z", "--others", "--ignored", "--exclude-standard")

    def copy() -> list[str]:
        names = listing.split("\0")[:-1]
        later = {name for name in names if _written_at(source / name) > before}
        mirror(source, target, [name for name in names if name not in later])
        return sorted(later)

    if not (later := await asyncio.to_thread(copy)):
        return []
    named = ", ".join(later[:3]) + ", ..." * (len(later) > 3)
    return [sendable(f"the fork lacks ignored files written since the node began: {named}")]


def _written_at(file: Path) -> float:
    """Package managers link one file into many projects, and each new link moves its `ctime`."""
    status = file.lstat()
    return status.st_mtime if status.st_nlink > 1 else status.st_ctime
