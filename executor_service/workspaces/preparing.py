"""Makes the place where a run works. Until a place is stored no node has run, so a half-made one
can be thrown away.
"""

import asyncio
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Workflow
from executor_service.workspaces.git import default_branch, find_checkout, find_commit, git
from executor_service.workspaces.locks import locked
from executor_service.workspaces.model import Workspace, WorkspaceKind, WorkspaceRequest
from service_kit.errors import FailedPrecondition, InvalidArgument
from service_kit.home import private_dir

OWN_BRANCHES = "runtally/"


def check_request(request: WorkspaceRequest, workflow: Workflow) -> None:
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
    if (request.git_ref or request.branch) and not request.git_url:
        in_git = request.directory and find_checkout(Path(request.directory))
        if not in_git or not _wants_worktree(request, workflow):
            raise InvalidArgument(
                "--from and --branch need a worktree or a clone; this run has none"
            )


def place_without_git(
    data_dir: Path, run_id: str, request: WorkspaceRequest, workflow: Workflow
) -> Workspace | None:
    """The place, if there is nothing to prepare."""
    base = request.base_branch or workflow.settings.base_branch
    if request.git_url or (request.directory and find_checkout(Path(request.directory))):
        return None
    if request.directory:
        return Workspace(WorkspaceKind.SHARED, request.directory, base_branch=base)
    return Workspace(WorkspaceKind.OWN, str(_own_folder(data_dir, run_id)), base_branch=base)


async def prepare(
    data_dir: Path, run_id: str, request: WorkspaceRequest, workflow: Workflow
) -> Workspace:
    if place := place_without_git(data_dir, run_id, request, workflow):
        return place
    folder = _own_folder(data_dir, run_id)
    slug = re.sub(r"[^A-Za-z0-9]+", "-", workflow.name).strip("-")[:40] or "run"
    branch = request.branch or f"{OWN_BRANCHES}{slug}-{run_id[:8]}"
    base = request.base_branch or workflow.settings.base_branch
    if request.git_url:
        return await _clone(folder, request, branch, base)
    directory = Path(request.directory)
    checkout = find_checkout(directory)
    assert checkout
    base = base or await default_branch(checkout)
    # A request that says where its worktree starts gets one or fails. Otherwise a repository
    # with no commit, which has nothing to cut one from, is used as it is.
    if not request.git_ref and (
        not _wants_worktree(request, workflow) or await _has_no_commit(checkout)
    ):
        return Workspace(WorkspaceKind.SHARED, request.directory, str(checkout), base_branch=base)
    # Two `git worktree add` at once trip over each other's half-written files.
    async with locked(data_dir / "locks" / f"worktrees-{short_hash(str(checkout))}"):
        await _add_worktree(checkout, folder, request, branch, base)
    await asyncio.to_thread(_copy_files, checkout, folder, workflow.settings.copy_files)
    inside = folder / directory.relative_to(checkout)
    return Workspace(WorkspaceKind.WORKTREE, str(inside), str(folder), branch, base)


def check_still_there(place: Workspace) -> None:
    """Made anew it would be empty, and the run would go on without what it has done."""
    folder = place.checkout or (place.directory if place.kind is WorkspaceKind.SHARED else "")
    if folder and not os.path.isdir(folder):
        how = ""
        if place.kind is WorkspaceKind.WORKTREE:
            command = shlex.join(["git", "worktree", "add", "--force", folder, place.branch])
            how = f" (in its repository, `{command}` restores what was committed)"
        raise FailedPrecondition(f"{folder}, where the run works, is gone; put it back{how}")


def _own_folder(data_dir: Path, run_id: str) -> Path:
    return data_dir / "workspaces" / run_id


def _wants_worktree(request: WorkspaceRequest, workflow: Workflow) -> bool:
    return not request.no_worktree and workflow.worktree is not False


async def _has_no_commit(checkout: Path) -> bool:
    return not await git(checkout, "rev-list", "--max-count=1", "--all")


async def _make_room(folder: Path) -> None:
    private_dir(folder.parent)
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


async def _start_commit(checkout: Path, request: WorkspaceRequest, base: str) -> str:
    name = request.git_ref or base or "HEAD"
    commit = await find_commit(checkout, name, f"origin/{name}")
    if commit is None:
        raise FailedPrecondition(f"the repository has no branch, tag or commit {name!r}")
    return commit


async def _add_worktree(
    checkout: Path, folder: Path, request: WorkspaceRequest, branch: str, base: str
) -> None:
    if folder.exists():
        await _make_room(folder)
        await git(checkout, "worktree", "prune")
    private_dir(folder.parent)
    if await find_commit(checkout, f"refs/heads/{branch}"):
        await git(checkout, "worktree", "add", "--quiet", str(folder), branch)
    else:
        start = await _start_commit(checkout, request, base)
        await git(checkout, "worktree", "add", "--quiet", "-b", branch, str(folder), start)


async def _clone(folder: Path, request: WorkspaceRequest, branch: str, base: str) -> Workspace:
    await _make_room(folder)
    await git(
        folder.parent, "clone", "--quiet", "--no-checkout", "--", request.git_url, str(folder)
    )
    base = base or await default_branch(folder)
    start = await find_commit(folder, f"refs/remotes/origin/{branch}")
    start = start or await _start_commit(folder, request, base)
    await git(folder, "checkout", "--quiet", "-B", branch, start)
    return Workspace(WorkspaceKind.CLONE, str(folder), str(folder), branch, base)


def _copy_files(checkout: Path, worktree: Path, names: Sequence[str]) -> None:
    """Config `worktree.copyFiles`: ignored files, such as .env, that a worktree would lack."""
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise FailedPrecondition(f"worktree.copyFiles names {name!r}, outside the repository")
        source, target = checkout / name, worktree / name
        try:
            if source.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                _copy_over(source, target)
        except OSError as error:
            raise FailedPrecondition(f"worktree.copyFiles cannot copy {name!r}: {error}") from None


def _copy_over(source: Path, target: Path) -> None:
    """`copytree` fails on a link that git has checked out; `copy2` writes through one."""
    if target.is_symlink():
        return
    if not source.is_dir():
        shutil.copy2(source, target)
        return
    target.mkdir(exist_ok=True)
    for entry in source.iterdir():
        if not entry.is_symlink():
            _copy_over(entry, target / entry.name)
        elif not os.path.lexists(target / entry.name):
            (target / entry.name).symlink_to(entry.readlink())
