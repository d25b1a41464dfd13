"""Keeps open pages up to date.

One feed says which runs have changed. A page that shows one is drawn again, once for all the
browsers that have it open, and is sent to them as a server-sent event.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from runtally.client import AsyncClient, rpc_errors
from runtally.ui.visits import Visitor
from runtally_api.executor.v1.executor_pb2 import WatchChangesRequest
from service_kit.background import stop_task
from service_kit.errors import RuntallyError, Unauthenticated, Unavailable
from service_kit.logs import get_logger

log = get_logger(__name__)

# While changes keep coming, all pages together are being drawn for about this share of the time.
_DRAWING_SHARE = 0.06
# A page may be this far ahead of its share, so that the first changes after a calm show at once.
_HEAD_START_SECONDS = 5.0
_URGENT_HEAD_START_SECONDS = 15.0
# So that one slow answer does not hold a page back for minutes.
_LONGEST_REST_SECONDS = 10.0
_RETRY_SECONDS = 0.5
_KEEP_ALIVE_SECONDS = 15.0


class Drawing(NamedTuple):
    html: str
    # As in Page.
    run_id: str
    refresh_seconds: float


Draw = Callable[[], Awaitable[Drawing]]


def _event(name: str, **data: object) -> bytes:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n".encode()


class _OpenPage:
    def __init__(self, draw: Draw, busy_pages: Callable[[], int]) -> None:
        self.browsers: set[asyncio.Event] = set()
        self.message = b""
        self.run_id = ""
        # When its share of the time will have paid for its drawings so far.
        self.paid_at = 0.0
        self._draw = draw
        self._busy_pages = busy_pages
        self._sent_html = ""
        self._outdated, self._urgent = asyncio.Event(), asyncio.Event()
        # However it ends, the streams end with it, and their browsers connect again.
        self.task = asyncio.create_task(self._keep_drawing())
        self.task.add_done_callback(lambda _: self._send(b"", ""))

    def outdate(self, *, urgent: bool) -> None:
        self._outdated.set()
        if urgent:
            self._urgent.set()

    def add(self, browser: asyncio.Event) -> None:
        self.browsers.add(browser)
        self._sent_html = ""
        self.outdate(urgent=True)

    async def _keep_drawing(self) -> None:
        while True:
            await asyncio.sleep(self.paid_at - _URGENT_HEAD_START_SECONDS - time.monotonic())
            await _wait(self._urgent, self.paid_at - _HEAD_START_SECONDS - time.monotonic())
            self._outdated.clear()
            self._urgent.clear()
            seconds = await self._draw_and_send()
            # Drawing with no news leaves the head start for news.
            await _wait(self._outdated, max(seconds, self.paid_at - time.monotonic()))

    async def _draw_and_send(self) -> float:
        """Returns the seconds after which it is to be drawn again anyway."""
        began, drawn_at = time.monotonic(), time.time()
        try:
            drawing = await self._draw()
        except RuntallyError as error:
            name = "refused" if isinstance(error, Unauthenticated) else "outage"
            self._send(_event(name, reason=str(error)), "")
            self.paid_at = 0.0
            return _RETRY_SECONDS if isinstance(error, Unavailable) else _LONGEST_REST_SECONDS
        except Exception:
            log.exception("page_not_drawn")
            raise
        now = time.monotonic()
        rest = (now - began) * max(1, self._busy_pages()) / _DRAWING_SHARE
        self.paid_at = max(self.paid_at, now) + min(rest, _LONGEST_REST_SECONDS)
        self.run_id = drawing.run_id
        if drawing.html != self._sent_html:
            self._send(_event("page", html=drawing.html, drawn_at=drawn_at), drawing.html)
        return drawing.refresh_seconds

    def _send(self, message: bytes, html: str) -> None:
        """A slow browser skips to the latest message."""
        self.message, self._sent_html = message, html
        for browser in self.browsers:
            browser.set()


class LivePages:
    def __init__(self) -> None:
        self._pages: dict[tuple[Visitor, str], _OpenPage] = {}
        self._is_closed = False

    async def stream(self, visitor: Visitor, url: str, draw: Draw) -> AsyncIterator[bytes]:
        key, news = (visitor, url), asyncio.Event()
        if key not in self._pages:
            self._pages[key] = _OpenPage(draw, self._busy_pages)
        page = self._pages[key]
        page.add(news)
        try:
            yield f"retry: {_RETRY_SECONDS * 1000:.0f}\n\n".encode()
            while not (page.task.done() or self._is_closed):
                message = page.message if await _wait(news, _KEEP_ALIVE_SECONDS) else b":\n\n"
                news.clear()
                yield message
        finally:
            page.browsers.remove(news)
            if not page.browsers:
                self._pages.pop(key).task.cancel()

    async def follow_changes(self) -> None:
        """The feed only says when to draw, so any visitor's client will do for it."""
        while True:
            for visitor in {visitor for visitor, _ in self._pages}:
                following = asyncio.create_task(self._follow(visitor.client))
                try:
                    while self._pages and not following.done():
                        await asyncio.wait([following], timeout=_KEEP_ALIVE_SECONDS)
                finally:
                    await stop_task(following)
                self._outdate_all()
            await asyncio.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        self._is_closed = True
        for page in self._pages.values():
            page.task.cancel()

    async def _follow(self, client: AsyncClient) -> None:
        with suppress(RuntallyError), rpc_errors():
            async for changes in client.executor.WatchChanges(WatchChangesRequest()):
                run_ids = {"", *changes.run_ids}
                for page in self._pages.values():
                    if page.run_id in run_ids or not changes.run_ids:
                        page.outdate(urgent=changes.status_changed)

    def _outdate_all(self) -> None:
        for page in self._pages.values():
            page.outdate(urgent=True)

    def _busy_pages(self) -> int:
        now = time.monotonic()
        return sum(page.paid_at > now for page in self._pages.values())


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(max(0.0, seconds)):
            await event.wait()
    return event.is_set()
