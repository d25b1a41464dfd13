"""Makes a run's workspace. No node runs until that is stored, so a half-made one can be removed."""

import asyncio
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import ProjectSettings, Workflow
from executor_service.workspaces.branches import IsOver, earlier_worktrees
from executor_service.workspaces.copying import copy_files, copy_uncommitted_changes
from executor_service.workspaces.git import (
    GitFailed,
    current_branch,
    default_branch,
    find_checkout,
    find_commit,
    git,
)
from executor_service.workspaces.locks import locked
from executor_service.workspaces.model import Origin, Workspace, WorkspaceKind, WorkspaceRequest
from executor_service.workspaces.starting import (
    Start,
    check_start_is_chosen,
    find_start,
    head_of,
    uncommitted_warnings,
)
from executor_service.workspaces.state import new_state_key
from executor_service.workspaces.submodules import fill_submodules
from service_kit.errors import FailedPrecondition, InvalidArgument
from service_kit.home import private_dir

OWN_BRANCHES = "runtally/"


class Placement(Struct, frozen=True):
    """The part of a workflow that says how its workspace is made."""

    name: str
    settings: ProjectSettings
    worktree: bool | None

    @classmethod
    def of(cls, workflow: Workflow) -> "Placement":
        return cls(workflow.name, workflow.settings, workflow.worktree)


def check_request(request: WorkspaceRequest, workflow: Workflow) -> Path | None:
    """Returns the checkout that its directory is in, if there is one."""
    if request.directory and request.git_url:
        raise InvalidArgument("give a directory or a git URL, not both")
    directory = request.directory
    if directory and not (os.path.isabs(directory) and os.path.isdir(directory)):
        raise InvalidArgument(
            f"{request.directory!r} is not the absolute path of a directory on the executor"
        )
    if request.no_worktree and request.directory and workflow.worktree:
        raise InvalidArgument(f"workflow {workflow.name} demands a worktree; drop --no-worktree")
    for name in (request.git_url, request.git_ref, request.branch, request.base_branch):
        if name.startswith("-") or not name.isprintable():
            raise InvalidArgument(f"{name!r} is not a git URL, branch or commit")
    checkout = find_checkout(Path(directory)) if directory else None
    has_own_branch = request.git_url or (checkout and _wants_worktree(request, workflow))
    if (request.git_ref or request.branch) and not has_own_branch:
        raise InvalidArgument("--from and --branch need a worktree or a clone; this run has none")
    return checkout


async def check_checkout(
    data_dir: Path,
    checkout: Path | None,
    request: WorkspaceRequest,
    workflow: Workflow,
    is_over: IsOver,
) -> list[str]:
    """Refuse a new run that would not work on the code that its caller means. Returns warnings."""
    if checkout is None or not _wants_worktree(request, workflow):
        return []
    if request.branch:
        await earlier_worktrees(checkout, request.branch, _workspaces(data_dir), is_over)
    await check_start_is_chosen(checkout, request, workflow.settings.base_branch)
    return await uncommitted_warnings(checkout)


def workspace_without_git(
    data_dir: Path,
    run_id: str,
    checkout: Path | None,
    request: WorkspaceRequest,
    workflow: Workflow | Placement,
    origin: Origin | None = None,
) -> Workspace | None:
    """The workspace, if there is nothing to prepare."""
    base = request.base_branch or workflow.settings.base_branch
    if request.git_url or checkout:
        return None
    if request.directory:
        return Workspace(WorkspaceKind.SHARED, request.directory, base_branch=base)
    folder = str(own_folder(data_dir, run_id))
    key = new_state_key(origin) if origin else ""
    return Workspace(WorkspaceKind.OWN, folder, base_branch=base, state_key=key)


def sub_run_request(parent: Workspace, *, own_worktree: bool) -> WorkspaceRequest:
    """A sub-run's own worktree starts from the commit that its parent started from."""
    start = parent.start_commit or parent.base_branch or "HEAD"
    return WorkspaceRequest(
        parent.directory, git_ref=start if own_worktree else "", base_branch=parent.base_branch
    )


async def prepare(
    data_dir: Path,
    run_id: str,
    request: WorkspaceRequest,
    workflow: Placement,
    is_over: IsOver,
) -> Workspace:
    directory = Path(request.directory)
    checkout = await asyncio.to_thread(find_checkout, directory) if request.directory else None
    if workspace := workspace_without_git(data_dir, run_id, checkout, request, workflow):
        return workspace
    folder = own_folder(data_dir, run_id)
    slug = re.sub(r"[^A-Za-z0-9]+", "-", workflow.name).strip("-")[:40] or "run"
    branch = request.branch or f"{OWN_BRANCHES}{slug}-{run_id[:8]}"
    base = request.base_branch or workflow.settings.base_branch
    if request.git_url:
        workspace = await _clone(folder, request, branch, base)
        await _fill(folder, Path(request.git_url.removeprefix("file://")), workflow)
        return workspace
    assert checkout
    base = base or await default_branch(checkout)
    key = await asyncio.to_thread(new_state_key, directory)
    here = Workspace(
        WorkspaceKind.SHARED, request.directory, str(checkout), base_branch=base, state_key=key
    )
    # A request that says where its worktree starts gets one or fails. Otherwise a repository
    # with no commit, which has nothing to cut one from, is used as it is.
    if not request.git_ref and (
        not _wants_worktree(request, workflow) or await _has_no_commit(checkout)
    ):
        return _started(here, await head_of(checkout))
    # Two `git worktree add` at once trip over each other's half-written files.
    repository = await git(checkout, "rev-parse", "--path-format=absolute", "--git-common-dir")
    async with locked(data_dir / "locks" / f"worktrees-{short_hash(repository)}"):
        await _remove_worktree(checkout, folder)
        earlier = await earlier_worktrees(checkout, branch, folder.parent, is_over)
        is_new = not await find_commit(checkout, f"refs/heads/{branch}")
        start = await find_start(checkout, request, base, branch)
        inside = folder / directory.relative_to(checkout)
        try:
            await _add_worktree(checkout, folder, branch, start if is_new else None)
            await _fill(folder, checkout, workflow)
            for worktree in earlier:
                await copy_uncommitted_changes(worktree, folder)
            await asyncio.to_thread(copy_files, checkout, folder, workflow.settings.copy_files)
            if not await asyncio.to_thread(inside.is_dir):
                raise FailedPrecondition(
                    f"{start.ref} has no folder {directory.relative_to(checkout)}, so the run "
                    "would work in an empty one; commit the folder, or use --no-worktree"
                )
        except (FailedPrecondition, asyncio.CancelledError):
            await _remove_worktree(checkout, folder)
            if is_new and await find_commit(checkout, f"refs/heads/{branch}"):
                await git(checkout, "branch", "-D", branch)
            raise
        for worktree in earlier:
            await git(worktree, "update-ref", "--no-deref", "HEAD", start.commit)
    workspace = Workspace(
        WorkspaceKind.WORKTREE, str(inside), str(folder), branch, base, state_key=key
    )
    return _started(workspace, start)


def own_folder(data_dir: Path, run_id: str) -> Path:
    return _workspaces(data_dir) / run_id


def _workspaces(data_dir: Path) -> Path:
    return data_dir / "workspaces"


def _started(workspace: Workspace, start: Start) -> Workspace:
    return replace(workspace, start_ref=start.ref, start_commit=start.commit)


def _wants_worktree(request: WorkspaceRequest, workflow: Workflow | Placement) -> bool:
    return not request.no_worktree and workflow.worktree is not False


async def _has_no_commit(checkout: Path) -> bool:
    return not await git(checkout, "rev-list", "--max-count=1", "--all")


async def _make_room(folder: Path) -> None:
    await asyncio.to_thread(private_dir, folder.parent)
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


async def _remove_worktree(checkout: Path, folder: Path) -> None:
    if await asyncio.to_thread(folder.exists):
        await _make_room(folder)
        with suppress(GitFailed):  # Git may not have got as far as listing it.
            await git(checkout, "worktree", "remove", "--force", "--force", str(folder))


async def _add_worktree(checkout: Path, folder: Path, branch: str, start: Start | None) -> None:
    """Without `start` the branch exists, and an earlier run's worktree may still be on it."""
    await asyncio.to_thread(private_dir, folder.parent)
    how = ("-b", branch, str(folder), start.commit) if start else ("--force", str(folder), branch)
    await _check_out(folder, branch, checkout, "worktree", "add", "--quiet", *how)


async def _clone(folder: Path, request: WorkspaceRequest, branch: str, base: str) -> Workspace:
    await _make_room(folder)
    await git(
        folder.parent, "clone", "--quiet", "--no-checkout", "--", request.git_url, str(folder)
    )
    base = base or await default_branch(folder)
    start = await find_start(folder, request, base, branch)
    await _check_out(folder, branch, folder, "checkout", "--quiet", "-B", branch, start.commit)
    return _started(Workspace(WorkspaceKind.CLONE, str(folder), str(folder), branch, base), start)


async def _check_out(folder: Path, branch: str, directory: Path, *command: str) -> None:
    """Run the git command that puts `branch` in `folder`. It fails even if only a hook did."""
    try:
        await git(directory, *command)
    except GitFailed as error:
        is_there = await asyncio.to_thread((folder / ".git").exists)
        if is_there and await current_branch(folder) == branch:
            said = f", and said: {error.reason}" if error.reason else ""
            raise FailedPrecondition(
                "no node ran, because the repository's post-checkout hook failed in the run's new "
                f"checkout{said}\nMend the hook and resume, or start a run with --no-worktree."
            ) from None
        raise


async def _fill(folder: Path, source: Path, workflow: Placement) -> None:
    if workflow.settings.init_submodules:
        await fill_submodules(folder, source)
