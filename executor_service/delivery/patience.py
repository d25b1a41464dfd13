"""Waiting for a database or a service to come back."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from service_kit.errors import RuntallyError, Unavailable
from service_kit.logs import get_logger

T = TypeVar("T")
log = get_logger(__name__)

_FIRST_DELAY_SECONDS = 0.02
_LONGEST_DELAY_SECONDS = 1.0


def _now() -> float:
    return asyncio.get_running_loop().time()


class Outage:
    """Whether something that we depend on is failing, and since when."""

    def __init__(self, subject: str, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._subject = subject
        # For each action that is being retried, oldest first: since when, and the last error.
        self._failing: dict[object, tuple[float, RuntallyError]] = {}

    @property
    def reason(self) -> str:
        """Empty while all is well."""
        return next((f"{self._subject}: {error}" for _, error in self._failing.values()), "")

    @property
    def seconds(self) -> float:
        return next((_now() - since for since, _ in self._failing.values()), 0.0)

    async def retry_until_available(
        self, action: Callable[[], Awaitable[T]], kind: type[RuntallyError] = Unavailable
    ) -> T:
        """Try `action` until it no longer raises that kind of error."""
        this, since, delay = object(), _now(), _FIRST_DELAY_SECONDS
        try:
            while True:
                try:
                    return await action()
                except kind as error:
                    # A service may come back, only to refuse our token.
                    logged = {each.status for _, each in self._failing.values()}
                    if error.status not in logged and not self._quiet:
                        log.warning("waiting", subject=self._subject, error=str(error))
                    self._failing[this] = (since, error)
                await asyncio.sleep(delay * random.uniform(0.5, 1))
                delay = min(delay * 2, _LONGEST_DELAY_SECONDS)
        finally:
            self._failing.pop(this, None)


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
