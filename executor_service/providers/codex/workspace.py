"""The folders that Codex's sandbox opens for writing, and tidying them afterwards."""

import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# To keep a command from creating these, the sandbox mounts over empty folders of their names.
_PROTECTED_NAMES = (".git", ".codex", ".agents", ".aws")


def git_directories(directory: Path) -> list[Path]:
    """Codex keeps these read-only unless they are named. A worktree has two."""
    command = ["git", "rev-parse", "--git-dir", "--git-common-dir"]
    try:
        found = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return sorted({(directory / line).resolve() for line in found.stdout.splitlines()})


@contextmanager
def removing_mount_points(roots: Iterable[Path]) -> Iterator[None]:
    """The sandbox leaves them behind when it is ended in the middle of a command."""
    paths = (root / name for root in roots for name in _PROTECTED_NAMES)
    absent = [path for path in paths if not path.exists()]
    try:
        yield
    finally:
        for path in absent:
            with suppress(OSError):
                path.rmdir()
