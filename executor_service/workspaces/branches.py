"""Git lets one worktree at a time be on a branch. A run that is over gives its branch up."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from executor_service.workspaces.git import GitFailed, git
from service_kit.errors import FailedPrecondition, InvalidArgument

# Takes a run's id, and says whether the run can never go on.
IsOver = Callable[[str], Awaitable[bool]]


async def is_never_over(_run_id: str) -> bool:
    """For a worktree on a new branch, as a fork's or a pod's, which takes none over."""
    return False


async def earlier_worktrees(
    checkout: Path, branch: str, workspaces: Path, is_over: IsOver
) -> list[Path]:
    """The worktrees of finished runs that are on `branch`. Raises if the branch is in use."""
    try:
        await git(checkout, "check-ref-format", f"refs/heads/{branch}")
    except GitFailed:
        raise InvalidArgument(f"git does not allow {branch!r} as the name of a branch") from None
    found = []
    for entry in (await git(checkout, "worktree", "list", "--porcelain")).split("\n\n"):
        first, *facts = entry.split("\n")
        if f"branch refs/heads/{branch}" not in facts:
            continue
        folder = Path(first.removeprefix("worktree "))
        if folder.parent != await asyncio.to_thread(workspaces.resolve):
            raise FailedPrecondition(
                f"the branch {branch} is checked out in {folder}; work there with --no-worktree, "
                f"or on a new branch with --from {branch}"
            )
        if not await is_over(folder.name):
            raise FailedPrecondition(
                f"run {folder.name} works on the branch {branch} and can still go on; finish it, "
                f"give it up with `runtally cancel --abandon {folder.name}`, or name another branch"
            )
        if await asyncio.to_thread(folder.is_dir):
            found.append(folder)
    return found
