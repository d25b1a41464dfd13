"""Keeps open pages up to date.

A visitor's feed says which of their runs have changed. A page that shows one is drawn again, once
for all of their tabs that have it open, and is sent to them as a server-sent event.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from runtally.client import rpc_errors
from runtally.ui.visits import Visitor
from runtally_api.executor.v1.executor_pb2 import WatchChangesRequest
from service_kit.errors import PermissionDenied, RuntallyError, Unauthenticated, Unavailable
from service_kit.logs import get_logger

log = get_logger(__name__)

# While changes keep coming, all pages together are being drawn for about this share of the time.
_DRAWING_SHARE = 0.06
# A page may be this far ahead of its share, or by one drawing if that is more, so that the first
# changes after a calm show at once. For a change of status it may be three times as far ahead.
_HEAD_START_SECONDS = 5.0
_URGENCY = 3
# A drawing counts as this long at most, so that one slow answer does not hold a page back.
_LONGEST_DRAWING_SECONDS = 0.6
_RETRY_SECONDS = 0.5
_RETRY_AFTER_ERROR_SECONDS = 10.0
_KEEP_ALIVE_SECONDS = 15.0


class Drawing(NamedTuple):
    html: str
    # As in Page.
    run_id: str
    refresh_seconds: float


Draw = Callable[[], Awaitable[Drawing]]


def _event(name: str, **data: object) -> bytes:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n".encode()


class _Share:
    """Divides the time for drawing equally among the open pages."""

    def __init__(self) -> None:
        self.pages = 0
        self._drawings = 0
        # It runs at half speed while two drawings are under way, as each then gets half the time.
        self._clock = self._read_at = 0.0

    async def timed(self, draw: Draw) -> tuple[Drawing, float]:
        began = self._count(+1)
        try:
            drawing = await draw()
        finally:
            ended = self._count(-1)
        return drawing, ended - began

    def rest_after(self, seconds: float) -> float:
        return min(seconds, _LONGEST_DRAWING_SECONDS) * self.pages / _DRAWING_SHARE

    def _count(self, change: int) -> float:
        now = time.monotonic()
        if self._drawings:
            self._clock += (now - self._read_at) / self._drawings
        self._read_at = now
        self._drawings += change
        return self._clock


class _OpenPage:
    def __init__(self, draw: Draw, share: _Share) -> None:
        self.browsers: set[asyncio.Event] = set()
        self.message = b""
        self.run_id = ""
        self._draw = draw
        self._share = share
        # When its share of the time will have paid for its drawings so far.
        self._paid_at = 0.0
        self._head_start = _HEAD_START_SECONDS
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
            await asyncio.sleep(self._paid_at - _URGENCY * self._head_start - time.monotonic())
            await _wait(self._urgent, self._paid_at - self._head_start - time.monotonic())
            self._outdated.clear()
            self._urgent.clear()
            seconds = await self._draw_and_send()
            # Drawing with no news leaves the head start for news.
            await _wait(self._outdated, max(seconds, self._paid_at - time.monotonic()))

    async def _draw_and_send(self) -> float:
        """Returns the seconds after which it is to be drawn again anyway."""
        drawn_at = time.time()
        try:
            drawing, seconds = await self._share.timed(self._draw)
        except RuntallyError as error:
            name = "refused" if isinstance(error, Unauthenticated | PermissionDenied) else "outage"
            self._send(_event(name, reason=str(error)), "")
            self._paid_at = 0.0
            return _RETRY_SECONDS if isinstance(error, Unavailable) else _RETRY_AFTER_ERROR_SECONDS
        except Exception:
            log.exception("page_not_drawn")
            raise
        rest = self._share.rest_after(seconds)
        self._paid_at = max(self._paid_at, time.monotonic()) + rest
        self._head_start = max(_HEAD_START_SECONDS, rest)
        self.run_id = drawing.run_id
        if drawing.html != self._sent_html:
            self._send(_event("page", html=drawing.html, drawn_at=drawn_at), drawing.html)
        return drawing.refresh_seconds

    def _send(self, message: bytes, html: str) -> None:
        """A slow browser skips to the latest message."""
        self.message, self._sent_html = message, html
        for browser in self.browsers:
            browser.set()


class _PagesOfVisitor:
    """Each visitor has their own feed, as a token may be confined to one team's runs."""

    def __init__(self, visitor: Visitor) -> None:
        self.by_url: dict[str, _OpenPage] = {}
        self._visitor = visitor
        self.feed = asyncio.create_task(self._keep_following())

    async def _keep_following(self) -> None:
        executor = self._visitor.client.executor
        while True:
            if self._visitor.sees_runs:
                with suppress(RuntallyError), rpc_errors():
                    async for changes in executor.WatchChanges(WatchChangesRequest()):
                        self._outdate(set(changes.run_ids), urgent=changes.status_changed)
                self._outdate(set(), urgent=True)
            await asyncio.sleep(_RETRY_SECONDS)

    def _outdate(self, run_ids: set[str], *, urgent: bool) -> None:
        """With no ids, any run may have changed."""
        for page in self.by_url.values():
            if page.run_id in run_ids or not (page.run_id and run_ids):
                page.outdate(urgent=urgent)


class LivePages:
    def __init__(self) -> None:
        self._visitors: dict[Visitor, _PagesOfVisitor] = {}
        self._share = _Share()
        self._is_closed = False

    async def stream(self, visitor: Visitor, url: str, draw: Draw) -> AsyncIterator[bytes]:
        if visitor not in self._visitors:
            self._visitors[visitor] = _PagesOfVisitor(visitor)
        pages, news = self._visitors[visitor].by_url, asyncio.Event()
        if url not in pages:
            pages[url] = _OpenPage(draw, self._share)
            self._share.pages += 1
        page = pages[url]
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
                pages.pop(url).task.cancel()
                self._share.pages -= 1
            if not pages:
                self._visitors.pop(visitor).feed.cancel()

    def close(self) -> None:
        self._is_closed = True
        for pages in self._visitors.values():
            for page in pages.by_url.values():
                page.task.cancel()


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(max(0.0, seconds)):
            await event.wait()
    return event.is_set()
