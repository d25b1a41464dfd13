"""An agent program's process, which reads and writes one JSON object on each line."""

import asyncio
import itertools
import json
import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

import psutil

from executor_service.processes.table import NewProcesses
from executor_service.processes.trees import end_processes
from executor_service.providers.request import Json

_STDIN, _STDOUT = 0, 1
_CLOSE_SECONDS = 5.0
# After it has exited, a process that it started may keep its pipes open.
_LAST_OUTPUT_SECONDS = 0.2


class ProcessEnded(Exception):
    """The program has exited."""


class Refused(Exception):
    """The program has turned a request down."""


class AgentProcess(asyncio.SubprocessProtocol):
    """A subclass speaks one program's protocol. `folder` is private, and is removed at the end."""

    def __init__(self, mark: Mapping[str, str], folder: Path, started_with: object) -> None:
        self.mark = mark
        self.folder = folder
        # Equal for the calls that would start the same process.
        self.started_with = started_with
        # Its last call has left nothing behind in it, so it may serve another.
        self.is_reusable = False
        # It has answered its first request, or will never do so.
        self.has_started = asyncio.Event()
        self.stderr: deque[str] = deque(maxlen=20)
        self._transport: asyncio.SubprocessTransport | None = None
        self._new_processes: NewProcesses
        self._ended = asyncio.Event()
        self._part_lines: dict[int, bytearray] = defaultdict(bytearray)
        # None says that it has ended.
        self._messages: asyncio.Queue[Json | None] = asyncio.Queue()
        self._answers: dict[str, asyncio.Future[Json | None]] = {}
        self._request_numbers = itertools.count(1)

    @property
    def is_running(self) -> bool:
        return self._transport is not None and self.exit_code is None

    @property
    def exit_code(self) -> int | None:
        return self._transport.get_returncode() if self._transport else None

    @property
    def has_messages(self) -> bool:
        return not self._messages.empty()

    async def next_message(self) -> Json:
        if (message := await self._messages.get()) is None:
            self._messages.put_nowait(None)
            raise ProcessEnded
        return message

    async def other_processes(self) -> set[int]:
        """Those that it has started, and that still run."""
        return await asyncio.to_thread(self._find_others)

    async def close(self) -> None:
        """Let it complete its files and exit."""
        self.is_reusable = False
        self.has_started.set()
        if self._transport:
            self._ask_to_exit(self._transport)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _CLOSE_SECONDS)
            self._transport.close()
            await self._ended.wait()

    async def end(self) -> None:
        """Close it, and leave nothing of it but its sessions."""
        was_idle = self.is_reusable
        await self.close()
        # Ending processes reads the whole process table twice, and an idle one has seldom left any.
        if not was_idle or await self.other_processes():
            await end_processes(self.mark)
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        lines, newline, rest = data.rpartition(b"\n")
        whole = self._part_lines.pop(fd, b"") + lines if newline else b""
        self._part_lines[fd] += rest
        for line in filter(None, whole.decode(errors="replace").split("\n")):
            if fd == _STDOUT:
                self._take_output(line)
            else:
                self._take_complaint(line)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.pipe_data_received(fd, b"\n")

    def process_exited(self) -> None:
        assert self._transport
        asyncio.get_running_loop().call_later(_LAST_OUTPUT_SECONDS, self._transport.close)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set()
        self._messages.put_nowait(None)
        for request_id in list(self._answers):
            self._answer(request_id, None)

    async def _start(self, command: Sequence[str], directory: Path, env: Mapping[str, str]) -> None:
        """It may be started again after `close`."""
        self._transport, self._ended, self._messages = None, asyncio.Event(), asyncio.Queue()
        self._new_processes = NewProcesses()
        await asyncio.get_running_loop().subprocess_exec(
            lambda: self, *command, cwd=directory, env={**env, **self.mark}
        )

    def _find_others(self) -> set[int]:
        assert self._transport
        found = {own := self._transport.get_pid()}
        for pid in self._new_processes.pids():
            with suppress(psutil.Error):
                each = psutil.Process(pid)
                if each.ppid() in found or self.mark.items() <= each.environ().items():
                    found.add(pid)
        return found - {own}

    def _write(self, message: Json) -> None:
        assert self._transport
        stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(_STDIN))
        if not stdin.is_closing():
            stdin.write(f"{json.dumps(message)}\n".encode())

    async def _request(self, with_id: Callable[[str], Json]) -> Json:
        """Write a request, and wait until `_answer` is given its id."""
        if self._ended.is_set():
            raise ProcessEnded
        request_id = str(next(self._request_numbers))
        self._answers[request_id] = asyncio.get_running_loop().create_future()
        self._write(with_id(request_id))
        if (answer := await self._answers[request_id]) is None:
            raise ProcessEnded
        return answer

    def _answer(self, request_id: str, answer: Json | None) -> None:
        self.has_started.set()
        if (waiting := self._answers.pop(request_id, None)) and not waiting.done():
            waiting.set_result(answer)

    def _take_output(self, line: str) -> None:
        try:
            message = json.loads(line)
        except ValueError:
            message = None
        if isinstance(message, dict):
            self._take(message)
        else:
            self._take_complaint(line)

    def _take(self, message: Json) -> None:
        self._messages.put_nowait(message)

    def _take_complaint(self, line: str) -> None:
        self.stderr.append(line)

    def _ask_to_exit(self, transport: asyncio.SubprocessTransport) -> None:
        cast(asyncio.WriteTransport, transport.get_pipe_transport(_STDIN)).close()
