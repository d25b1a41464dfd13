"""The folders that Codex's sandbox opens for writing, and the mount points that it needs there."""

import asyncio
import fcntl
import os
import stat
import subprocess
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from executor_service.workspaces.git import find_checkout
from executor_service.workspaces.locks import try_lock

# To keep a command from creating these, the sandbox mounts over empty folders of their names.
# Each call holds a shared lock on the last, so that all processes know when they are in use.
_PROTECTED_NAMES = (".git", ".codex", ".agents", ".aws")
# The sticky bit tells those that another call made from a user's own empty folders.
_MODE = stat.S_ISVTX | 0o755


def git_directories(directory: Path) -> list[Path]:
    """Codex keeps these read-only unless they are named. A worktree has two."""
    command = ["git", "rev-parse", "--git-dir", "--git-common-dir"]
    try:
        found = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return sorted({(directory / line).resolve() for line in found.stdout.splitlines()})


def project_marker(directory: Path) -> str:
    """For a folder inside a checkout: a relative path that exists only from the checkout's top.

    Codex reads instructions up to the nearest `.git`, which may be another call's mount point.
    """
    top = find_checkout(directory := directory.resolve())
    return "../" * len(top.parents) + f".{top}/.git" if top and top != directory else ""


class MountPoints:
    """Keeps them in place until the last call that shares a folder has ended.

    Codex would make and remove them around each command. That fails the commands that other Codex
    processes start meanwhile, and a command that is stopped leaves them behind.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: ExitStack | None = ExitStack()

    async def keep_in(self, roots: Iterable[Path]) -> None:
        await asyncio.to_thread(self._keep_in, roots)

    async def aclose(self) -> None:
        # A stop must not lose an answer that has arrived. The thread goes on.
        with suppress(asyncio.CancelledError):
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self._close))

    def _keep_in(self, roots: Iterable[Path]) -> None:
        with self._lock:
            for root in roots:
                # The user's config may name a folder that is missing or read-only.
                with suppress(OSError):
                    if self._kept:
                        self._kept.enter_context(_mount_points_in(root))

    def _close(self) -> None:
        with self._lock:
            if self._kept:
                self._kept.close()
            self._kept = None


@contextmanager
def _mount_points_in(root: Path) -> Iterator[None]:
    paths = [root / name for name in _PROTECTED_NAMES]
    absent = [path for path in paths if not os.path.lexists(path)]
    descriptor = _share(paths[-1])
    try:
        for path in paths:
            _make(path)
        yield
    finally:
        for path in paths:
            with suppress(OSError):
                is_ours = path in absent or path.lstat().st_mode & stat.S_ISVTX
                if is_ours and try_lock(descriptor):
                    path.rmdir()
        os.close(descriptor)


def _share(path: Path) -> int:
    """Make it and lock it. A call that is ending may remove it in between."""
    while True:
        _make(path)
        with suppress(FileNotFoundError), ExitStack() as unless_kept:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY)
            unless_kept.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(descriptor), path.lstat()):
                unless_kept.pop_all()
                return descriptor


def _make(path: Path) -> None:
    with suppress(FileExistsError):
        path.mkdir(_MODE)
