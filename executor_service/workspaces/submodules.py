"""Checks out the submodules of a new worktree or clone, which git leaves empty."""

import asyncio
from pathlib import Path

from executor_service.workspaces.git import GitFailed, find_commit, git
from service_kit.errors import FailedPrecondition

# Marks the commit that a submodule began at, so that cleaning does not take it for the run's work.
_START_REF = "refs/remotes/runtally/start"


async def fill_submodules(folder: Path, source: Path) -> None:
    """`source` is the checkout that `folder` was made from, if that is on this machine.

    A submodule comes from there if it can, which needs no network and has unpushed commits.
    """
    for name, path, commit in await _submodules(folder):
        inner, local = folder / path, source / path
        # A setting for one command cannot have "=" in its name.
        is_local = "=" not in name and local.is_absolute() and await _is_checked_out(local)
        try:
            if is_local and await find_commit(local, commit):
                await _copy(folder, name, path, local)
            else:
                await git(folder, "submodule", "update", "--quiet", "--init", "--", path)
        except GitFailed as error:
            raise FailedPrecondition(
                f"cannot check out the submodule {path}: {error.reason}\nTo leave submodules "
                "empty, set `worktree.initSubmodules: false` in config.yaml."
            ) from None
        # It stays empty if its own setting is `update = none`.
        if await _is_checked_out(inner):
            await git(inner, "update-ref", _START_REF, "HEAD")
            await fill_submodules(inner, local)


def has_submodules(folder: Path) -> bool:
    return (folder / ".gitmodules").is_file()


async def has_unpushed_submodule(folder: Path) -> bool:
    """A submodule's repository is removed with its worktree, so a merge above it saves nothing."""
    unpushed = "git rev-list --max-count=1 HEAD --branches --not --remotes"
    return bool(await git(folder, "submodule", "foreach", "--quiet", "--recursive", unpushed))


async def _is_checked_out(folder: Path) -> bool:
    return await asyncio.to_thread((folder / ".git").exists)


async def _copy(folder: Path, name: str, path: str, local: Path) -> None:
    config = (
        f"submodule.{name}.url={local}",
        f"submodule.{name}.active=true",
        "protocol.file.allow=always",
    )
    await git(folder, "submodule", "update", "--quiet", "--checkout", "--", path, config=config)
    # A push from the run should go where one from the source would.
    url = await git(local, "config", "--default", str(local), "--get", "remote.origin.url")
    await git(folder / path, "remote", "set-url", "--", "origin", url)


async def _submodules(folder: Path) -> list[tuple[str, str, str]]:
    """The name, path and commit of each."""
    if not await asyncio.to_thread(has_submodules, folder):
        return []
    found = []
    for setting in (await git(folder, "config", "--file=.gitmodules", "--list", "-z")).split("\0"):
        key, _, path = setting.partition("\n")
        if key.startswith("submodule.") and key.endswith(".path"):
            # The file may still name a submodule that has been removed.
            entry = (await git(folder, "ls-tree", "HEAD", "--", path)).split()
            if entry and entry[1] == "commit":
                found.append((key.removeprefix("submodule.").removesuffix(".path"), path, entry[2]))
    return found
