"""Keeps a running call's session so that it outlives the executor."""

import asyncio
import os
import shlex
import shutil
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import ClassVar, Generic, Protocol, TypeVar

import msgspec

from executor_service.graph.model import Attempt
from executor_service.providers.news import notice, publish
from executor_service.providers.request import Request
from executor_service.providers.shared_sessions import SharedSession
from executor_service.providers.stored_sessions import HOME_VARIABLES, agent_home
from service_kit.home import private_dir
from service_kit.session_ids import whole_session

_SAVE_SECONDS = 0.1
TRAIL_FILE = "trail.json"


class Bookmark(Protocol):
    """Says where in its session an attempt's responses are. It is stored as JSON."""

    forks_need_their_base: ClassVar[bool]
    # Takes a session's id, and opens that in a terminal.
    resume_command: ClassVar[str]

    @property
    def session_id(self) -> str: ...

    def files(self, home: Path) -> Iterator[Path]: ...


_B = TypeVar("_B")


class Trail(msgspec.Struct, Generic[_B]):
    home: str
    # Empty if the session is not copied.
    shared_dir: str
    bookmark: _B


class SessionKeeper:
    def __init__(self, provider: str, request: Request, attempt: Attempt) -> None:
        self.home = agent_home(provider, {**os.environ, **request.env})
        self._attempt = attempt
        self._directory = request.directory
        self._base = request.session_id
        self._shared_dir = shared = request.shared_sessions_dir
        # The deployment has put the agent's whole home in the data directory.
        if shared and request.variable(HOME_VARIABLES[provider]):
            self._shared_dir = None if self.home.is_relative_to(shared.parent) else shared
        self._bookmark: Bookmark | None = None
        self._copy: SharedSession | None = None
        self._saving = threading.Lock()

    @asynccontextmanager
    async def keeping(self) -> AsyncIterator[None]:
        scratch = await asyncio.to_thread(self._begin)
        following = asyncio.create_task(self._follow())
        try:
            yield
        finally:
            following.cancel()
            if self._bookmark:
                session = whole_session(self._bookmark.session_id)
                command = f"{self._bookmark.resume_command} {session}"
                there = f"cd {shlex.quote(str(self._directory))} && {command}"
                self._attempt.log(f"[open this session: {there}]\n")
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
        trail = Trail(str(self.home), str(self._shared_dir or ""), bookmark)
        unfinished = self._attempt.scratch_dir / f".{TRAIL_FILE}"
        unfinished.write_bytes(msgspec.json.encode(trail))
        unfinished.replace(unfinished.with_name(TRAIL_FILE))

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
