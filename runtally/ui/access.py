"""Who may use the dashboard, and with which client of the services."""

import hmac
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from runtally.client import AsyncClient
from runtally.ui.visits import Visitor
from service_kit.errors import PermissionDenied, Unauthenticated
from service_kit.home import create_private_file

_DAY_SECONDS = 24 * 3600
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_MOST_SESSIONS_OF_A_TOKEN = 200
_TOKEN = re.compile("[!-~]{1,2000}")


class Session(NamedTuple):
    """A browser sends a host's cookies to all of its ports, but only under the cookie's path.

    So each session has its pages under a path that a server on another port cannot guess.
    """

    name: str
    cookie: str
    # An action needs this too, since an address can be passed on. Only our pages can read it.
    proof: str

    @property
    def path(self) -> str:
        return f"/~{self.name}/"

    @property
    def has_ended(self) -> bool:
        return int(self.name.partition("-")[0], 16) < time.time()

    def check_proof(self, proof: str) -> None:
        if not _same(proof, self.proof):
            raise Unauthenticated("sign in again to act from this browser")


class Access(ABC):
    takes_tokens: bool
    session_seconds: int
    _secret: bytes

    @abstractmethod
    def first_link(self, address: str) -> str:
        """Called once, with the address that is listened on."""

    @abstractmethod
    def origin_of(self, host: str) -> str | None:
        """The origin of our pages under this Host header, or None if it is not ours."""

    @abstractmethod
    async def sign_in(self, fields: Mapping[str, str]) -> Session:
        """Raises Unauthenticated."""

    @abstractmethod
    async def visitor(self, session: Session) -> Visitor:
        """Raises Unauthenticated."""

    async def sign_out(self, session: Session) -> None:
        """Forgets what is kept for the session."""
        return

    def session(self, name: str, cookie: str) -> Session:
        session = self._signed(name)
        if not _same(cookie, session.cookie) or session.has_ended:
            raise Unauthenticated("you are not signed in")
        return session

    def _new_session(self) -> Session:
        ends_at = int(time.time()) + self.session_seconds
        return self._signed(f"{ends_at:x}-{secrets.token_urlsafe(12)}")

    def _signed(self, name: str) -> Session:
        cookie, proof = (
            hmac.new(self._secret, f"{purpose} {name}".encode(), "sha256").hexdigest()
            for purpose in ("cookie", "proof")
        )
        return Session(name, cookie, proof)


class KeyAccess(Access):
    """For one person on this machine. A key works once, and its session outlasts a restart."""

    takes_tokens = False
    session_seconds = 7 * _DAY_SECONDS

    def __init__(self, client: AsyncClient, scheme: str, announce: Callable[[str], None]) -> None:
        file = client.home / "ui-secret"
        create_private_file(file, secrets.token_urlsafe(32).encode())
        self._secret = file.read_bytes()
        self._visitor = Visitor(client)
        self._scheme = scheme
        self._announce = announce
        self._address = self._key = ""

    def first_link(self, address: str) -> str:
        self._address = address
        # A session is good for this address alone.
        self._secret += address.encode()
        return self._new_link()

    def origin_of(self, host: str) -> str | None:
        # Any port, so that a tunnel works.
        name, _, port = host.rpartition(":")
        names = (*_LOOPBACK_NAMES, self._address.rpartition(":")[0])
        is_ours = host in names or (name in names and port.isdecimal())
        return f"{self._scheme}://{host}" if is_ours else None

    async def sign_in(self, fields: Mapping[str, str]) -> Session:
        if not _same(fields.get("key", ""), self._key):
            raise Unauthenticated("this link has been used; the terminal shows a new one")
        self._announce(self._new_link())
        return self._new_session()

    async def visitor(self, session: Session) -> Visitor:
        return self._visitor

    def _new_link(self) -> str:
        self._key = secrets.token_urlsafe(24)
        return f"{self._scheme}://{self._address}/?key={self._key}"


class TokenAccess(Access):
    """For a team. A visitor's token stays in this process's memory until their session ends."""

    takes_tokens = True
    session_seconds = _DAY_SECONDS

    def __init__(self, url: str) -> None:
        parts = urlsplit(url.lower())
        self._host = parts.netloc.removesuffix(":443" if parts.scheme == "https" else ":80")
        self._origin = f"{parts.scheme}://{self._host}"
        self._secret = secrets.token_bytes()
        # Each with its token, oldest first.
        self._visitors: dict[Session, tuple[Visitor, str]] = {}

    def first_link(self, address: str) -> str:
        return self._origin

    def origin_of(self, host: str) -> str | None:
        return self._origin if host == self._host else None

    async def sign_in(self, fields: Mapping[str, str]) -> Session:
        token, name = fields.get("token", "").strip(), fields.get("name", "").strip()[:200]
        # With no token, the client would fall back on this process's own.
        if not _TOKEN.fullmatch(token):
            raise Unauthenticated("a token is one word of at most 2,000 ASCII characters")
        client = AsyncClient(token=token, user=name or "a visitor", on_warning=lambda _: None)
        session = self._new_session()
        self._visitors[session] = Visitor(await client.__aenter__()), token
        try:
            await self.visitor(session)
        except BaseException:
            await self.sign_out(session)
            raise
        alike = [each for each, (_, its) in self._visitors.items() if its == token]
        ended = [each for each in self._visitors if each.has_ended]
        for each in (*alike[:-_MOST_SESSIONS_OF_A_TOKEN], *ended):
            await self.sign_out(each)
        return session

    async def visitor(self, session: Session) -> Visitor:
        """The executor is asked every time, so that a revoked token opens nothing."""
        if session not in self._visitors:
            raise Unauthenticated("you have signed out")
        visitor, _ = self._visitors[session]
        try:
            with visitor.asking():
                await visitor.client.list(limit=1)
            visitor.sees_runs = True
        except PermissionDenied:
            visitor.sees_runs = False
        return visitor

    async def sign_out(self, session: Session) -> None:
        if kept := self._visitors.pop(session, None):
            await kept[0].client.__aexit__()

    async def close(self) -> None:
        for session in list(self._visitors):
            await self.sign_out(session)


def _same(offered: str, expected: str) -> bool:
    return bool(expected) and hmac.compare_digest(offered.encode(), expected.encode())
