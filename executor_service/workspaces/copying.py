"""Brings files that git does not check out into a new worktree."""

import asyncio
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from executor_service.workspaces.git import git
from service_kit.errors import FailedPrecondition


async def copy_uncommitted_changes(earlier: Path, worktree: Path) -> None:
    """Both are at the same commit. `earlier` keeps its files."""
    changed = await git(earlier, "diff", "--name-only", "-z", "--no-renames", "HEAD", "--")
    untracked = await git(earlier, "ls-files", "-z", "--others", "--exclude-standard")
    names = [name for name in f"{changed}\0{untracked}".split("\0") if name]
    try:
        await asyncio.to_thread(mirror, earlier, worktree, names)
    except OSError as error:
        raise FailedPrecondition(
            f"cannot copy the uncommitted work in {earlier}: {error}"
        ) from None


def mirror(earlier: Path, worktree: Path, names: Sequence[str]) -> None:
    # Removals come first, since a file may have become a folder or the other way round.
    for name in names:
        if (worktree / name).is_symlink() or (worktree / name).is_file():
            (worktree / name).unlink()
    for name in names:
        source, target = earlier / name, worktree / name
        if source.is_symlink() or source.is_file():
            if target.is_dir():
                shutil.rmtree(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target, follow_symlinks=False)


def copy_files(checkout: Path, worktree: Path, names: Sequence[str]) -> None:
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
