"""A file that is read again as it changes, so that secrets rotate without a restart."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from service_kit.errors import InvalidArgument
from service_kit.logs import get_logger

T = TypeVar("T")

RECHECK_SECONDS = 1.0

log = get_logger(__name__)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error


class Watched(Generic[T]):
    """A value from files. A first load that fails raises; a later one keeps the old value."""

    def __init__(self, load: Callable[[], T]) -> None:
        self._load = load
        self._value = load()
        self._loaded_at = time.monotonic()
        self._problem = ""

    def get(self) -> T:
        if time.monotonic() - self._loaded_at >= RECHECK_SECONDS:
            self._loaded_at = time.monotonic()
            try:
                self._value, self._problem = self._load(), ""
            except InvalidArgument as error:
                if str(error) != self._problem:
                    log.error("reload_failed", error=error)
                self._problem = str(error)
        return self._value
