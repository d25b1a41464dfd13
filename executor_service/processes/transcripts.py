"""What each attempt said and did: a file that begins with a JSON line naming the attempt."""

import io
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from executor_service.processes.node_files import open_node_file
from executor_service.processes.threads import FILE_THREADS
from runtally_api.executor.v1.executor_pb2 import ReadLogsResponse
from service_kit.errors import RuntallyError
from service_kit.home import private_opener
from service_kit.logs import get_logger
from service_kit.masking import StreamMask, mask

log = get_logger(__name__)

MAX_CHARACTERS = 256 * 1024 * 1024
_PART_CHARACTERS = 128 * 1024


class Transcript:
    """Written by a thread, with secrets masked. If that fails, it costs the node only a warning.

    The file is open only during a write, so that many nodes can run under a low `ulimit -n`.
    """

    def __init__(self, folder: Callable[[], Path], heading: dict[str, str | int]) -> None:
        self._folder = folder
        self._name = f"{heading['invocation']:06}-{time.time_ns()}-{id(self):x}.log"
        self._mask = StreamMask()
        self._unwritten = [f"{json.dumps(heading)}\n"]
        self._room = MAX_CHARACTERS
        self._writing: Future[None] | None = None
        self._lock = threading.Lock()

    def write(self, text: str) -> None:
        with self._lock:
            self._add(self._mask.feed(text))

    def close(self) -> Future[None] | None:
        """Returns the writing that is still going on."""
        with self._lock:
            if rest := self._mask.rest():
                self._add(rest)
            self._room = 0
            return self._writing

    def _add(self, text: str) -> None:
        if self._room > 0:
            self._room -= len(text)
            self._unwritten.append(text if self._room > 0 else "\n[the transcript is cut here]\n")
            self._writing = self._writing or FILE_THREADS.submit(self._write_all)

    def _write_all(self) -> None:
        while parts := self._take_unwritten():
            try:
                with open(self._folder() / self._name, "ab", opener=private_opener) as file:
                    file.writelines(part.encode(errors="replace") for part in parts)
            except (OSError, RuntallyError) as error:
                with self._lock:
                    self._room, self._unwritten = 0, []
                log.warning("transcript_not_written", error=str(error))

    def _take_unwritten(self) -> list[str]:
        with self._lock:
            parts, self._unwritten = self._unwritten, []
            if not parts:
                self._writing = None
            return parts


class TranscriptReader:
    """Reads the transcripts of one node, its body included, or of all; oldest first."""

    def __init__(self, run_folder: Path, node_id: str) -> None:
        self._folder = run_folder / "attempts"
        self._node_id = node_id
        self._bytes_read: dict[Path, int] = {}

    def new_parts(self) -> Iterator[ReadLogsResponse]:
        """What has been written since the last call."""
        for path in sorted(self._folder.glob("*.log")):
            # A node may have removed the file, or written one that is no transcript.
            with suppress(FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
                is_longer = path.lstat().st_size > self._bytes_read.get(path, 0)
                if is_longer and (file := open_node_file(self._folder.parent, path)):
                    yield from self._read(path, file)

    def _read(self, path: Path, opened: io.BufferedReader) -> Iterator[ReadLogsResponse]:
        with io.TextIOWrapper(opened, encoding="utf-8", errors="replace", newline="") as file:
            first = file.readline(_PART_CHARACTERS)
            if not first.endswith("\n"):
                return
            heading, wanted = json.loads(first), self._node_id
            name = heading["node_id"]
            if wanted in ("", name) or name.startswith((f"{wanted}.", f"{wanted}:")):
                if path in self._bytes_read:
                    file.seek(self._bytes_read[path])
                while text := file.read(_PART_CHARACTERS):
                    # Again, for a transcript written before the secret was known.
                    yield ReadLogsResponse(**heading, text=mask(text))
                self._bytes_read[path] = file.tell()
