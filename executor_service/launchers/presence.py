"""Which embedded processes on this machine are alive, without waiting for a lease to run out."""

import asyncio
import fcntl
import os
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

from executor_service.workspaces.locks import locked, open_lock, try_lock

# Holders with this prefix live for one command, and servers leave their runs alone.
EMBEDDED = "embedded-"

_WATCHDOG_SECONDS = 5


class Presence:
    """Each process locks two files. Its watchdog shares the second until the nodes are gone."""

    def __init__(self, folder: Path, holder: str) -> None:
        self._folder = folder
        self.nodes_descriptor = open_lock(folder / f"{holder}.nodes")
        self._descriptor = open_lock(folder / f"{holder}.new")
        try_lock(self.nodes_descriptor)
        try_lock(self._descriptor)
        # Named only once locked, or another process might take it for a dead one's.
        (folder / f"{holder}.new").rename(folder / f"{holder}.process")

    def is_alive(self, holder: str) -> bool:
        return self._is_locked(f"{holder}.process")

    def dead(self) -> list[str]:
        holders = (path.stem for path in self._folder.glob("*.process"))
        return [holder for holder in holders if not self.is_alive(holder)]

    def recovering(self) -> AbstractAsyncContextManager[None]:
        """One process at a time tidies up after the dead, and the others wait for it."""
        return locked(self._folder / "recovery")

    async def wait_for_nodes(self, holder: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_WATCHDOG_SECONDS):
                while self._is_locked(f"{holder}.nodes"):
                    await asyncio.sleep(0.02)

    def forget(self, holder: str) -> None:
        for suffix in ("process", "nodes"):
            (self._folder / f"{holder}.{suffix}").unlink(missing_ok=True)

    def close(self) -> None:
        """Unless they were forgotten, our files now tell the next process to recover our runs."""
        os.close(self._descriptor)
        os.close(self.nodes_descriptor)

    def _is_locked(self, name: str) -> bool:
        try:
            with (self._folder / name).open() as file:
                return not try_lock(file.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False
