"""Removes a finished run's workspace, but never work that exists nowhere else."""

import asyncio
from contextlib import suppress
from pathlib import Path

from executor_service.workspaces.git import GitFailed, current_branch, git
from executor_service.workspaces.model import Workspace, WorkspaceKind
from executor_service.workspaces.preparing import OWN_BRANCHES
from executor_service.workspaces.removing import remove_tree
from executor_service.workspaces.submodules import has_submodules, has_unpushed_submodule

_COMMITS_COMPARED = 200


def removable_folder(workspace: Workspace) -> Path | None:
    """The folder that the run made, if it is still there."""
    if workspace.kind in (WorkspaceKind.SHARED, WorkspaceKind.PARENTS):
        return None
    folder = Path(workspace.checkout or workspace.directory)
    return folder if folder.exists() else None


async def reason_to_keep(workspace: Workspace, folder: Path) -> str:
    if workspace.kind is WorkspaceKind.OWN:
        return "it holds files, and is not a git checkout" if any(folder.iterdir()) else ""
    status = ("status", "--porcelain", "--untracked-files=all", "--ignore-submodules=none")
    if await git(folder, *status):
        return "it has uncommitted changes"
    if has_submodules(folder) and await has_unpushed_submodule(folder):
        return "one of its submodules has commits that are not pushed"
    if workspace.kind is WorkspaceKind.CLONE:
        if await _linked_worktrees(folder):
            return "other worktrees, such as its sub-runs', depend on it until they are removed"
        unmerged = ["HEAD", "--exclude=refs/tags/*", "--all", "--not", "--remotes"]
    else:
        # The branch that it is on now may not be the one that it was given.
        current = await current_branch(folder)
        names = {workspace.branch, current or workspace.branch, f"{OWN_BRANCHES}*"}
        others = [*(f"--exclude={name}" for name in names), "--branches", "--remotes"]
        unmerged = ["--ignore-missing", "HEAD", f"refs/heads/{workspace.branch}", "--not", *others]
    has_own = await git(folder, "rev-list", "--max-count=1", *unmerged)
    if has_own and not await _was_squashed(workspace, folder, unmerged):
        return "it has commits that are neither merged nor pushed"
    return ""


async def reason_not_to_force(workspace: Workspace, folder: Path) -> str:
    """A person who gives up one run's work has not given up its forks', which its clone holds."""
    if workspace.kind is WorkspaceKind.CLONE:
        with suppress(GitFailed):  # A broken repository holds nothing.
            for worktree in await _linked_worktrees(folder):
                if worktree.parent == folder.parent.resolve():
                    return f"it holds the commits of run {worktree.name}; clean that run first"
    return ""


async def _was_squashed(workspace: Workspace, folder: Path, unmerged: list[str]) -> bool:
    """Whether the base branch has all that the run changed, in commits of its own."""
    # Only what is checked out is compared, so there must be no commits elsewhere.
    if await git(folder, "rev-list", "--max-count=1", *unmerged, "HEAD"):
        return False
    for base in (
        f"refs/heads/{workspace.base_branch}",
        f"refs/remotes/origin/{workspace.base_branch}",
    ):
        with suppress(GitFailed):  # There is no such branch.
            listing = ("diff", "--name-only", "--no-renames", "-z")
            changed = (await git(folder, *listing, f"{base}...HEAD", "--")).split("\0")[:-1]
            if await _has_version_of(folder, base, changed) or await _merges_to_nothing(
                folder, base
            ):
                return True
    return False


async def _has_version_of(folder: Path, base: str, paths: list[str]) -> bool:
    """Some commit of `base` has these files just as the run left them."""
    touching = ("--literal-pathspecs", "rev-list", f"--max-count={_COMMITS_COMPARED}")
    for commit in (await git(folder, *touching, f"HEAD..{base}", "--", *paths[:100])).split():
        differing = await git(folder, "diff", "--name-only", "--no-renames", "-z", commit, "HEAD")
        if not set(differing.split("\0")).intersection(paths):
            return True
    return False


async def _merges_to_nothing(folder: Path, base: str) -> bool:
    """For a squash that came after others' changes to the same files."""
    merged = await git(folder, "merge-tree", "--write-tree", base, "HEAD")
    return merged == await git(folder, "rev-parse", f"{base}^{{tree}}")


async def _linked_worktrees(repository: Path) -> list[Path]:
    _main, *linked = (await git(repository, "worktree", "list", "--porcelain")).split("\n\n")
    there = (entry for entry in linked if "\nprunable" not in entry)
    return [Path(entry.partition("\n")[0].removeprefix("worktree ")) for entry in there]


async def remove(workspace: Workspace, folder: Path, force: bool = False) -> None:
    """`force` discards uncommitted changes too."""
    if workspace.kind is not WorkspaceKind.WORKTREE:
        await asyncio.to_thread(remove_tree, folder)
        return
    repository = await git(folder, "rev-parse", "--path-format=absolute", "--git-common-dir")
    # Without --force git refuses any worktree that has submodules.
    how = ["--force"] if force or has_submodules(folder) else []
    await git(repository, "worktree", "remove", *how, str(folder))
    if workspace.branch.startswith(OWN_BRANCHES) and await _is_unused(repository, workspace.branch):
        await git(repository, "branch", "-D", workspace.branch)


async def _is_unused(repository: str, branch: str) -> bool:
    """It exists, and no later run has it checked out."""
    found = await git(repository, "branch", "--list", "--format=-%(worktreepath)", branch)
    return found == "-"
