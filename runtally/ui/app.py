"""The dashboard's routes, and the checks that every request passes first."""

import asyncio
import mimetypes
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
    StreamingResponse,
)
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtally.ui import actions, downloads
from runtally.ui.access import Access, Session
from runtally.ui.live import Drawing, LivePages
from runtally.ui.pages import changes, compare, now, run, runs, spend, start
from runtally.ui.rendering import assets, render
from runtally.ui.visits import Page, PageMaker, Setup, Visit
from service_kit.errors import (
    InvalidArgument,
    NotFound,
    RuntallyError,
    Unauthenticated,
    Unavailable,
)

_PAGES: dict[str, PageMaker] = {
    "/": now.page,
    "/runs": runs.page,
    "/runs/{run_id:path}": run.page,
    "/changes/{run_id:path}": changes.fragment,
    "/compare": compare.page,
    "/start": start.page,
    "/spend": spend.page,
    "/spend/runs": spend.runs_page,
    "/spend/table": spend.table_fragment,
}
_DOWNLOADS: dict[str, downloads.Download] = {
    "/spend.csv": downloads.spend,
    "/output/{run_id:path}": downloads.output,
    "/transcript/{run_id:path}": downloads.transcript,
    "/patch/{run_id:path}": downloads.patch,
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'self'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}
_HTTP_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "FAILED_PRECONDITION": 409,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}
_COOKIE = "runtally-session"
_LARGEST_FORM_BYTES = 1024 * 1024
_DRAWING_SECONDS = 30


def dashboard(setup: Setup, access: Access, live: LivePages) -> ASGIApp:
    answers = _Answers(setup, access, live)
    of_a_session = [
        *(Route(path, partial(answers.download, read)) for path, read in _DOWNLOADS.items()),
        *(Route(path, partial(answers.page, make)) for path, make in _PAGES.items()),
        Route("/actions/{action}", answers.act, methods=["POST"]),
        Route("/sign-out", answers.sign_out, methods=["POST"]),
        Route("/{path:path}", partial(answers.page, _no_page)),
    ]
    routes = [
        Mount("/~{session}", routes=of_a_session),
        *(Route(path, partial(_asset, path)) for path in assets()),
        Route("/sign-in", answers.sign_in, methods=["POST"]),
        Route("/{path:path}", answers.take_key),
    ]
    app = Starlette(routes=routes, exception_handlers={RuntallyError: answers.refusal})
    return _Guarded(access, app)


@dataclass(frozen=True)
class _Guarded:
    access: Access
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        reason = _why_foreign(self.access, scope["method"], Headers(scope=scope))
        answer = PlainTextResponse(reason, 403) if reason else self.app
        await answer(scope, receive, send_with_headers)


def _why_foreign(access: Access, method: str, headers: Headers) -> str:
    ours = access.origin_of(headers.get("host", "").lower())
    if ours is None:
        return "The dashboard is not served under this host name; see `runtally ui --url`."
    is_reading = method in ("GET", "HEAD")
    # Another site may link to a page, and may do nothing else.
    is_link = is_reading and headers.get("sec-fetch-dest") == "document"
    from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if headers.get("origin", ours if is_reading else "") != ours or (
        from_elsewhere and not is_link
    ):
        return "The dashboard answers only its own pages."
    return ""


async def _asset(path: str, request: Request) -> Response:
    kept = {"cache-control": "max-age=31536000, immutable"}
    return Response(assets()[path], media_type=mimetypes.guess_type(path)[0], headers=kept)


async def _no_page(visit: Visit) -> Page:
    raise NotFound("there is no such page")


class _Answers:
    def __init__(self, setup: Setup, access: Access, live: LivePages) -> None:
        self._setup = setup
        self._access = access
        self._live = live

    async def page(self, make: PageMaker, request: Request) -> Response:
        """The same address gives a page, or to an EventSource each new state of it."""
        draw = partial(self._draw, make, request)
        if request.headers.get("accept") == "text/event-stream":
            visit = await self._visit(request)
            events = self._live.stream(visit.visitor, str(request.url), draw)
            unbuffered = {"x-accel-buffering": "no"}
            return StreamingResponse(events, media_type="text/event-stream", headers=unbuffered)
        drawn_at = {"x-drawn-at": str(time.time())}
        return HTMLResponse((await draw()).html, headers=drawn_at)

    async def download(self, read: downloads.Download, request: Request) -> Response:
        visit = await self._visit(request)
        name, parts = read(visit)
        with visit.visitor.asking():  # An error can be shown only before the first part is sent.
            first = await anext(parts, b"")

        async def whole() -> AsyncIterator[bytes]:
            yield first
            async for part in parts:
                yield part

        saved_as = {"content-disposition": f'attachment; filename="{name}"'}
        return StreamingResponse(whole(), media_type="text/plain", headers=saved_as)

    async def act(self, request: Request) -> Response:
        visit = await self._visit(request)
        self._session(request).check_proof(request.headers.get("x-proof", ""))
        action = actions.BY_NAME.get(request.path_params["action"])
        if action is None:
            raise NotFound("there is no such action")
        fields = await _fields(request)
        with visit.visitor.asking():
            return JSONResponse({"location": await action(visit, fields)})

    async def take_key(self, request: Request) -> Response:
        """Any other address outside a session's path gets the page for signing in."""
        if (
            request.method != "GET"
            or "key" not in request.query_params
            or self._access.takes_tokens
        ):
            raise Unauthenticated("you are not signed in")
        session = await self._access.sign_in(request.query_params)
        response = RedirectResponse(f"{session.path}#proof={session.proof}", 303)
        return self._with_cookie(request, response, session, self._access.session_seconds)

    async def sign_in(self, request: Request) -> Response:
        session = await self._access.sign_in(await _fields(request))
        response = JSONResponse({"home": session.path, "proof": session.proof})
        return self._with_cookie(request, response, session, self._access.session_seconds)

    async def sign_out(self, request: Request) -> Response:
        session = self._session(request)
        await self._access.sign_out(session)
        return self._with_cookie(request, JSONResponse({"location": "."}), session, seconds=0)

    async def refusal(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, RuntallyError)
        status = _HTTP_STATUSES.get(error.status, 500)
        if request.method == "POST":
            return JSONResponse({"error": str(error)}, status)
        template = "sign_in.html" if status == 401 else "error.html"
        page = Page(
            template, {"error": str(error), "status": status}, refresh_seconds=status == 503
        )
        return HTMLResponse(await self._render(request, page), status)

    def _session(self, request: Request) -> Session:
        cookie = request.cookies.get(_COOKIE, "")
        session = self._access.session(request.path_params["session"], cookie)
        request.state.home = session.path
        return session

    async def _visit(self, request: Request) -> Visit:
        visitor = await self._access.visitor(self._session(request))
        request.state.sees_runs = visitor.sees_runs
        run_id = request.path_params.get("run_id", "")
        return Visit(self._setup, visitor, request.query_params, run_id)

    async def _draw(self, make: PageMaker, request: Request) -> Drawing:
        """The session is checked each time, so that a stream ends with it."""
        try:
            async with asyncio.timeout(_DRAWING_SECONDS):
                visit = await self._visit(request)
                with visit.visitor.asking():
                    page = await make(visit)
        except TimeoutError:
            raise Unavailable(f"the services gave no answer in {_DRAWING_SECONDS} s") from None
        return Drawing(await self._render(request, page), page.run_id, page.refresh_seconds)

    async def _render(self, request: Request, page: Page) -> str:
        shell = {
            "setup": self._setup,
            "takes_tokens": self._access.takes_tokens,
            "is_live": bool(page.refresh_seconds),
            # A refusal may come before these are known.
            "home": getattr(request.state, "home", "/"),
            "sees_runs": getattr(request.state, "sees_runs", True),
        }
        return await asyncio.to_thread(render, page.template, {**shell, **page.values})

    def _with_cookie(
        self, request: Request, response: Response, session: Session, seconds: int
    ) -> Response:
        secure = str(self._access.origin_of(request.headers["host"].lower())).startswith("https:")
        response.set_cookie(
            _COOKIE, session.cookie, seconds, path=session.path, secure=secure, httponly=True
        )
        return response


async def _fields(request: Request) -> dict[str, str]:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > _LARGEST_FORM_BYTES:
            raise InvalidArgument(f"a form may hold {_LARGEST_FORM_BYTES >> 20} MiB")
    try:
        return msgspec.json.decode(body, type=dict[str, str])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArgument(f"the form is not a JSON object of text: {error}") from None
