"""Copies of sessions in the data directory, from which another executor goes on with them.

An agent keeps its sessions beside its login, in a home that each executor may have to itself.
So the files stay where the agent puts them, and are copied as they grow. All of this blocks.
"""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from service_kit.home import private_dir
from service_kit.session_ids import whole_session

_COMPARED_BYTES = 4096


class SharedSession:
    def __init__(self, shared_dir: Path, session_id: str) -> None:
        self.folder = shared_dir / whole_session(session_id)
        # Laid out like an agent's home.
        self.files = self.folder / "files"
        self._homes = self.folder / "homes"
        # By file, the size at which this object left its copy.
        self._sizes: dict[Path, int] = {}

    def homes(self) -> set[Path]:
        """The agents' homes that it was in."""
        with suppress(FileNotFoundError):
            return set(map(Path, self._homes.read_text(encoding="utf-8").splitlines()))
        return set()

    def bring_to(self, home: Path) -> None:
        for name in self._names():
            if not _extends(home / name, self.files / name):
                _replace(self.files / name, home / name)
                self._note_home(home)

    def take_history_of(self, earlier: "SharedSession") -> None:
        """For a fork that refers to the session that it came from, which may be pruned first."""
        for name in earlier._names():
            (self.files / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(earlier.files / name, self.files / name)
            except OSError:  # Not every file system has links.
                _replace(earlier.files / name, self.files / name)

    def save(self, home: Path, paths: Iterable[Path]) -> None:
        if not self._sizes:
            self._note_home(home)
        for path in paths:
            with suppress(FileNotFoundError):
                self._save(path, self.files / path.relative_to(home))

    def catch_up(self, home: Path) -> None:
        """Add what the agent wrote after its executor last saved, if `home` is within reach."""
        for name in self._names():
            if _extends(home / name, self.files / name):
                _append(home / name, self.files / name)

    def _save(self, path: Path, copy: Path) -> None:
        size = self._sizes.get(path)
        # If the copy has changed, another executor has taken the session over.
        if size is not None and (path.stat().st_size == size or copy.stat().st_size != size):
            return
        (_append if _extends(path, copy) else _replace)(path, copy)
        self._sizes[path] = copy.stat().st_size

    def _names(self) -> Iterator[Path]:
        paths = (path for path in self.files.rglob("[!.]*") if path.is_file())
        return (path.relative_to(self.files) for path in paths)

    def _note_home(self, home: Path) -> None:
        if home not in self.homes():
            private_dir(self.folder)
            with self._homes.open("a", encoding="utf-8") as file:
                file.write(f"{home}\n")


def _extends(longer: Path, shorter: Path) -> bool:
    """Whether `longer` has the end of `shorter` in the same place. Their lines hold unique ids."""
    with suppress(FileNotFoundError), longer.open("rb") as whole, shorter.open("rb") as part:
        start = max(0, part.seek(0, os.SEEK_END) - _COMPARED_BYTES)
        whole.seek(start)
        part.seek(start)
        end = part.read()
        return whole.read(len(end)) == end
    return False


def _append(source: Path, target: Path) -> None:
    with source.open("rb") as new, target.open("r+b") as old:
        new.seek(old.seek(0, os.SEEK_END))
        shutil.copyfileobj(new, old)


def _replace(source: Path, target: Path) -> None:
    unfinished = target.with_name(f".{uuid.uuid4().hex}")
    private_dir(target.parent)
    shutil.copy(source, unfinished)
    unfinished.replace(target)
