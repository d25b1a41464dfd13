"""Keeps a running call's session so that it outlives the executor, and reads it after a crash."""

import asyncio
import os
import shutil
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from executor_service.graph.contexts import Attempt
from executor_service.providers.claude.history import ClaudeBookmark
from executor_service.providers.codex.history import CodexBookmark
from executor_service.providers.news import notice, publish
from executor_service.providers.request import Request
from executor_service.providers.shared_sessions import SharedSession
from executor_service.providers.stored_sessions import HOME_VARIABLES, agent_home
from runtally_api.accounting.v1.events_pb2 import Usage
from service_kit.home import private_dir

_SAVE_SECONDS = 0.1
_TRAIL = "trail.json"

# Says where in its session an attempt's responses are.
Bookmark = ClaudeBookmark | CodexBookmark


class _Trail(msgspec.Struct):
    home: str
    # Empty if the session is not copied.
    shared_dir: str
    bookmark: Bookmark


class SessionKeeper:
    def __init__(self, provider: str, request: Request, attempt: Attempt) -> None:
        self.home = agent_home(provider, {**os.environ, **request.env})
        self._attempt = attempt
        self._base = request.session_id
        self._shared_dir = shared = request.shared_sessions_dir
        # The deployment has put the agent's whole home in the data directory.
        if shared and request.variable(HOME_VARIABLES[provider]):
            self._shared_dir = None if self.home.is_relative_to(shared.parent) else shared
        self._bookmark: Bookmark | None = None
        self._copy: SharedSession | None = None
        self._saving = threading.Lock()

    @asynccontextmanager
    async def keeping(self) -> AsyncIterator[Path]:
        """Gives a private folder for the call. It is removed at the end, or after a crash."""
        scratch = await asyncio.to_thread(self._begin)
        following = asyncio.create_task(self._follow())
        try:
            yield scratch
        finally:
            following.cancel()
            # A second stop must not lose an answer that has arrived. The thread goes on.
            ending = asyncio.get_running_loop().run_in_executor(None, self._end, scratch)
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ending)

    async def mark(self, bookmark: Bookmark) -> None:
        if bookmark != self._bookmark:
            self._bookmark = bookmark
            await asyncio.to_thread(self._write_trail, bookmark)

    def _begin(self) -> Path:
        if self._shared_dir and self._base:
            SharedSession(self._shared_dir, self._base).bring_to(self.home)
        return private_dir(self._attempt.scratch_dir)

    def _write_trail(self, bookmark: Bookmark) -> None:
        trail = _Trail(str(self.home), str(self._shared_dir or ""), bookmark)
        unfinished = self._attempt.scratch_dir / f".{_TRAIL}"
        unfinished.write_bytes(msgspec.json.encode(trail))
        unfinished.replace(unfinished.with_name(_TRAIL))

    async def _follow(self) -> None:
        while self._shared_dir:
            await asyncio.sleep(_SAVE_SECONDS)
            with suppress(OSError):  # The last save reports it, if it lasts.
                await asyncio.to_thread(self._save)

    def _end(self, scratch: Path) -> None:
        try:
            self._save()
        except OSError as error:
            publish(self._attempt, [notice(f"other executors will not find its session: {error}")])
        shutil.rmtree(scratch, ignore_errors=True)

    def _save(self) -> None:
        if not (self._shared_dir and (bookmark := self._bookmark)):
            return
        with self._saving:
            if self._copy is None:
                copy = SharedSession(private_dir(self._shared_dir), bookmark.session_id)
                if bookmark.forks_need_their_base and self._base not in ("", bookmark.session_id):
                    copy.take_history_of(SharedSession(self._shared_dir, self._base))
                self._copy = copy
            self._copy.save(self.home, bookmark.files(self.home))


def usage_left_behind(scratch: Path) -> list[Usage]:
    """The finished responses in the session of an attempt whose executor was lost. This blocks.

    They have the ids under which the attempt reported them, if it did, so each counts once.
    """
    with suppress(OSError, msgspec.DecodeError):
        trail = msgspec.json.decode((scratch / _TRAIL).read_bytes(), type=_Trail)
        home = Path(trail.home)
        if trail.shared_dir:
            copy = SharedSession(Path(trail.shared_dir), trail.bookmark.session_id)
            copy.catch_up(home)
            home = copy.files
        return trail.bookmark.responses(home)
    return []
