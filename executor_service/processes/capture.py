"""Reading one output stream of a process, on the event loop."""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import Callable, Iterable
from typing import IO, TYPE_CHECKING, ClassVar, Self
from weakref import WeakSet

from service_kit.masking import StreamMask

if TYPE_CHECKING:
    from executor_service.graph.model import Attempt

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

    With `keep_characters` only the end is kept, and with its secrets masked. Once the `with` block
    is left it discards what comes, so that a server that a node left running neither blocks nor
    gets SIGPIPE.
    """

    # The pipes that such servers hold.
    left_open: ClassVar[WeakSet[Capture]] = WeakSet()

    def __init__(
        self,
        pipe: IO[bytes],
        attempt: Attempt,
        keep_characters: int | None = None,
        on_overflow: Callable[[], None] | None = None,
    ) -> None:
        self._pipe = pipe
        self._attempt: Attempt | None = attempt
        self._keep_characters = keep_characters
        self._on_overflow = on_overflow
        self._loop = asyncio.get_running_loop()
        self._decoder = _Decoder("replace")
        # One for each stream, since the other may be read between two halves of a secret.
        self._mask = StreamMask()
        self._pieces: list[str] = []
        self._size = 0
        self._ended: asyncio.Future[None] = self._loop.create_future()

    def __enter__(self) -> Self:
        self._loop.add_reader(self._pipe.fileno(), self._read)
        return self

    def __exit__(self, *error: object) -> None:
        if self._attempt is not None:
            self._take(self._decoder.decode(b"", final=True), self._attempt)
            self._show(self._mask.rest(), self._attempt)
        self._attempt = None
        if not self._ended.done():
            self.left_open.add(self)

    @property
    def overflowed(self) -> bool:
        return self._size > OUTPUT_LIMIT_BYTES

    def text(self) -> str:
        """Hand over what was kept."""
        pieces, self._pieces = self._pieces, []
        return "".join(pieces)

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
            self.left_open.discard(self)
        elif self._attempt is not None:
            self._size += len(data)
            self._take(self._decoder.decode(data), self._attempt)

    def _take(self, text: str, attempt: Attempt) -> None:
        if self.overflowed and self._on_overflow is not None:
            self._on_overflow()
        elif text:
            if self._keep_characters is None:
                self._pieces.append(text)
            self._show(self._mask.feed(text), attempt)

    def _show(self, masked: str, attempt: Attempt) -> None:
        if self._keep_characters is not None:
            self._pieces = ["".join([*self._pieces, masked])[-self._keep_characters :]]
        if masked and not self.overflowed:
            attempt.log(masked)
            attempt.progress(activity_in(masked))
