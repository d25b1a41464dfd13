"""The folders that Codex's sandbox opens for writing, and the mount points that it needs there."""

import asyncio
import fcntl
import os
import stat
import struct
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from executor_service.workspaces.git import find_checkout

# To keep a command from creating these, the sandbox mounts over empty folders of their names.
_PROTECTED_NAMES = (".git", ".codex", ".agents", ".aws")
# The sticky bit marks a folder as ours, so that a user's own empty folder is never removed.
_MODE = stat.S_ISVTX | 0o755
# Calls tell each other what they do by shared locks on these bytes of the writable folder. Unlike
# flock(), such locks leave the folder free for a user's `flock FOLDER COMMAND`.
_USING, _REMOVING = 0, 1
# C's `struct flock`: kind, whence, start, length and process.
_FLOCK = struct.Struct("hhqqi4x")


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
    A checkout at `/a/b` gives `../.././a/b/.git`.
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
    """A call takes one lock and then looks for the other, so of two that race, one sees both."""
    paths = [root / name for name in _PROTECTED_NAMES]
    with ExitStack() as stack:
        folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, folder)
        with _holding(folder, _USING):
            while _is_held_elsewhere(folder, _REMOVING):
                time.sleep(0.001)
            stack.callback(_remove_if_unused, folder, paths, made := set[Path]())
            for path in paths:
                with suppress(FileExistsError):
                    path.mkdir(_MODE)
                    made.add(path)
            yield


def _remove_if_unused(folder: int, paths: Iterable[Path], made: set[Path]) -> None:
    with _holding(folder, _REMOVING):
        if not _is_held_elsewhere(folder, _USING):
            for path in paths:
                with suppress(OSError):
                    if path in made or path.lstat().st_mode & stat.S_ISVTX:
                        path.rmdir()


@contextmanager
def _holding(folder: int, byte: int) -> Iterator[None]:
    _lock(folder, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte)
    try:
        yield
    finally:
        # Closing would not do, since a fork of this process may have the descriptor too.
        _lock(folder, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, byte)


def _is_held_elsewhere(folder: int, byte: int) -> bool:
    return _lock(folder, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte) != fcntl.F_UNLCK


def _lock(folder: int, command: int, kind: int, byte: int) -> int:
    answer = fcntl.fcntl(folder, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    return int(_FLOCK.unpack(answer)[0])
