"""What each attempt said and did: a file that begins with a JSON line naming the attempt."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

from executor_service.engine.folders import RunFolders
from runtally_api.executor.v1.executor_pb2 import ReadLogsResponse
from service_kit.errors import RuntallyError
from service_kit.home import private_opener
from service_kit.logs import get_logger

log = get_logger(__name__)

MAX_CHARACTERS = 256 * 1024 * 1024
_PART_CHARACTERS = 128 * 1024


class Transcript:
    """A transcript that cannot be written costs the node nothing but a warning."""

    def __init__(self, folders: RunFolders, heading: dict[str, str | int]) -> None:
        self._folders = folders
        self._heading = heading
        self._file: TextIO | None = None
        self._room = MAX_CHARACTERS
        self._lock = threading.Lock()

    def write(self, text: str) -> None:
        with self._lock:
            if self._room <= 0:
                return
            self._room -= len(text)
            try:
                self._file = self._file or self._create()
                self._file.write(text if self._room > 0 else "\n[the transcript is cut here]\n")
                self._file.flush()
            except (OSError, RuntallyError) as error:
                self._room = 0
                log.warning("transcript_not_written", run=self._folders.run_id, error=str(error))

    def close(self) -> None:
        with self._lock:
            self._room = 0
            if self._file:
                with suppress(OSError):
                    self._file.close()

    def _create(self) -> TextIO:
        name = f"{self._heading['invocation']:06}-{time.time_ns()}-{id(self):x}.log"
        file = open(  # noqa: SIM115
            self._folders.attempts / name,
            "x",
            encoding="utf-8",
            errors="replace",
            opener=private_opener,
        )
        file.write(f"{json.dumps(self._heading)}\n")
        return file


def read_transcripts(folders: RunFolders, node_id: str) -> Iterator[ReadLogsResponse]:
    """Those of one node, its body included, or of all; oldest first."""
    for path in sorted(folders.root.glob("attempts/*.log")):
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            first = file.readline()
            if not first.endswith("\n"):
                continue
            heading = json.loads(first)
            name = heading["node_id"]
            if node_id in ("", name) or name.startswith((f"{node_id}.", f"{node_id}:")):
                while text := file.read(_PART_CHARACTERS):
                    yield ReadLogsResponse(**heading, text=text)
