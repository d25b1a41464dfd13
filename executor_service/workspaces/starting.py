"""Which commit a run starts from."""

from pathlib import Path

from msgspec import Struct

from executor_service.workspaces.git import (
    current_branch,
    default_branch,
    find_commit,
    git,
    has_commits,
)
from executor_service.workspaces.model import WorkspaceRequest
from service_kit.errors import FailedPrecondition


class Start(Struct, frozen=True):
    ref: str
    commit: str


async def find_start(checkout: Path, request: WorkspaceRequest, base: str, branch: str) -> Start:
    """The run's branch if it exists, else --from, else the base branch."""
    if start := await _first_of(checkout, f"refs/heads/{branch}", f"refs/remotes/origin/{branch}"):
        return start
    name = request.git_ref or base or "HEAD"
    names = [name, f"origin/{name}"]
    if name == "HEAD":
        names = [await current_branch(checkout) or name]
    elif not request.git_ref and await _is_behind(checkout, *names):
        names.reverse()
    if start := await _first_of(checkout, *names):
        return start
    raise FailedPrecondition(f"the repository has no branch, tag or commit {name!r}")


async def head_of(checkout: Path) -> Start:
    """Empty before the first commit."""
    commit = await find_commit(checkout, "HEAD")
    return Start(await current_branch(checkout) or "HEAD", commit) if commit else Start("", "")


async def check_start_is_chosen(
    checkout: Path, request: WorkspaceRequest, configured_base: str
) -> None:
    """On a branch with its own commits, or at an old tag, the caller may mean that or the base."""
    branch = request.branch
    if branch and (
        existing := await _first_of(
            checkout, f"refs/heads/{branch}", f"refs/remotes/origin/{branch}"
        )
    ):
        if request.git_ref and await has_commits(
            checkout, request.git_ref, beyond=[existing.commit]
        ):
            raise FailedPrecondition(
                f"the branch {branch} exists, and lacks commits of {request.git_ref}; leave out "
                "--from to go on with it, or name a new branch"
            )
        return
    if request.git_ref or request.base_branch or configured_base:
        return
    base = await default_branch(checkout)
    if not base:
        return
    if await has_commits(checkout, "HEAD", beyond=[base, f"origin/{base}"]):
        difference = f"has commits that {base} lacks"
    elif not await current_branch(checkout) and await _is_older(checkout, request, base):
        difference = f"is at an older commit than {base}"
    else:
        return
    here = (await head_of(checkout)).ref
    raise FailedPrecondition(
        f"{here} {difference}, so say where the run starts: --from HEAD for a worktree of {here}, "
        f"--base {base} for one of {base}, or --no-worktree for this checkout itself. "
        "`worktree.baseBranch` in config.yaml chooses for every run",
        facts={"current_branch": here, "base_branch": base},
    )


async def uncommitted_warnings(checkout: Path) -> list[str]:
    # The run has its own copy of the workflow's files, edits included.
    ours = (":(exclude,glob)**/.runtally/**", ":(exclude,glob)**/.archon/**")
    if await git(checkout, "status", "--porcelain", "--untracked-files=no", "--", ".", *ours):
        return [
            f"the uncommitted changes in {checkout} are not in the run's worktree; commit them, or "
            "use --no-worktree"
        ]
    return []


async def _first_of(checkout: Path, *names: str) -> Start | None:
    for name in names:
        if commit := await find_commit(checkout, name):
            return Start(name.removeprefix("refs/heads/").removeprefix("refs/remotes/"), commit)
    return None


async def _is_behind(checkout: Path, local: str, remote: str) -> bool:
    """A local branch that has commits of its own is not behind, whatever the remote one has."""
    return await has_commits(checkout, remote, beyond=[local]) and not await has_commits(
        checkout, local, beyond=[remote]
    )


async def _is_older(checkout: Path, request: WorkspaceRequest, base: str) -> bool:
    start = await find_start(checkout, request, base, request.branch)
    return await has_commits(checkout, start.commit, beyond=["HEAD"])
