"""Following the JSON Lines files in which the agent programs record their sessions."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from executor_service.providers.request import Json


class SessionFile:
    def __init__(self, path: str, *, from_end: bool = False) -> None:
        self.path = Path(path)
        self._offset = self.path.stat().st_size if from_end and self.path.exists() else 0

    @property
    def has_lines(self) -> bool:
        return self._offset > 0

    def skip_to(self, text: str) -> None:
        """Pass over the lines before the first that holds `text`, without parsing them."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            self._offset = sum(map(len, takewhile(lambda line: text.encode() not in line, file)))

    def new_lines(self) -> Iterator[Json]:
        """The whole lines written since the last call. The file need not exist yet."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                # A program that was killed can leave half a line for the next one to end.
                with suppress(ValueError):
                    yield json.loads(line)
