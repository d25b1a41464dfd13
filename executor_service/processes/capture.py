"""Reading one output stream of a process, on the event loop."""

from __future__ import annotations

import asyncio
import codecs
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from executor_service.graph.contexts import Attempt

OUTPUT_LIMIT_BYTES = 64 << 20
OUTPUT_TOO_LARGE = (
    f"the output is over the limit of {OUTPUT_LIMIT_BYTES >> 20} MiB; "
    "write it to a file in $ARTIFACTS_DIR instead"
)

_READ_BYTES = 1 << 16
_ACTIVITY_CHARACTERS = 200
_Decoder = codecs.getincrementaldecoder("utf-8")


def activity_in(text: str) -> str:
    return text.rstrip().rpartition("\n")[2][:_ACTIVITY_CHARACTERS]


class Capture:
    """A pipe whose text is kept, and copied to the attempt's transcript up to the limit.

    Once its `with` block is left it discards what comes, so that a server that a node left running
    neither blocks nor gets SIGPIPE.
    """

    def __init__(
        self,
        attempt: Attempt,
        keep_characters: int | None = None,
        on_overflow: Callable[[], None] | None = None,
    ) -> None:
        self._attempt: Attempt | None = attempt
        self._keep_characters = keep_characters
        self._on_overflow = on_overflow
        self._loop = asyncio.get_running_loop()
        self._decoder = _Decoder("replace")
        self._pieces: list[str] = []
        self._size = 0
        self._started = False
        self._ended: asyncio.Future[None] = self._loop.create_future()

    def __enter__(self) -> Self:
        read_fd, self.write_fd = os.pipe()
        self._pipe = open(read_fd, "rb", buffering=0)
        return self

    def __exit__(self, *error: object) -> None:
        self._attempt = None
        if not self._started:
            os.close(self.write_fd)
            self._pipe.close()

    def start(self) -> None:
        """Call it once the process has its copy of `write_fd`."""
        self._started = True
        os.close(self.write_fd)
        self._loop.add_reader(self._pipe.fileno(), self._read)

    @property
    def overflowed(self) -> bool:
        return self._size > OUTPUT_LIMIT_BYTES

    def text(self) -> str:
        """Hand over what was kept."""
        pieces, self._pieces = self._pieces, []
        return "".join([*pieces, self._decoder.decode(b"", final=True)])

    @staticmethod
    async def wait_for_ends(captures: Iterable[Capture], seconds: float) -> None:
        if still_open := [each._ended for each in captures if not each._ended.done()]:
            await asyncio.wait(still_open, timeout=seconds)

    def _read(self) -> None:
        data = self._pipe.read(_READ_BYTES)
        if not data:
            self._loop.remove_reader(self._pipe.fileno())
            self._pipe.close()
            self._ended.set_result(None)
        elif self._attempt is not None:
            self._size += len(data)
            self._take(self._decoder.decode(data), self._attempt)

    def _take(self, text: str, attempt: Attempt) -> None:
        if self._keep_characters is not None:
            self._pieces = ["".join([*self._pieces, text])[-self._keep_characters :]]
        elif not self.overflowed:
            self._pieces.append(text)
        if not self.overflowed:
            attempt.log(text)
            attempt.progress(activity_in(text))
        elif self._on_overflow is not None:
            self._on_overflow()
