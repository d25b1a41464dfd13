"""Who may use the dashboard, and with which client of the services."""

import base64
import hmac
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from runtally.client import AsyncClient
from runtally.ui.visits import Visitor
from service_kit.errors import InvalidArgument, Unauthenticated
from service_kit.home import create_private_file

_DAY_SECONDS = 24 * 3600
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_MOST_VISITORS = 200
_LONGEST_SIGN_IN = 2000


class Session(NamedTuple):
    cookie: str
    # Browsers send a host's cookies to all of its ports. So an action also needs this, which the
    # page keeps in storage that no other port can read.
    proof: str = ""


class Access(Protocol):
    takes_tokens: bool
    cookie_name: str
    session_seconds: int

    def first_link(self, address: str) -> str:
        """Called once, with the address that is listened on."""

    def origin_of(self, host: str) -> str | None:
        """The origin of our pages under this Host header, or None if it is not ours."""

    async def sign_in(self, fields: Mapping[str, str]) -> Session: ...

    async def visitor(self, cookie: str) -> Visitor:
        """Raises Unauthenticated."""

    def check_proof(self, cookie: str, proof: str) -> None:
        """Raises Unauthenticated."""


class KeyAccess:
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
        self._address = self._key = self.cookie_name = ""

    def first_link(self, address: str) -> str:
        self._address, self.cookie_name = address, f"runtally-{address.rpartition(':')[2]}"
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
        claim = f"{int(time.time()) + self.session_seconds}-{secrets.token_hex(8)}"
        cookie = f"{claim}.{self._signed('session', claim)}"
        return Session(cookie, self._signed("proof", cookie))

    async def visitor(self, cookie: str) -> Visitor:
        claim, _, signature = cookie.partition(".")
        is_ours = _same(signature, self._signed("session", claim))
        if not is_ours or int(claim.partition("-")[0]) < time.time():
            raise Unauthenticated("open the link that `runtally ui` printed")
        return self._visitor

    def check_proof(self, cookie: str, proof: str) -> None:
        if not _same(proof, self._signed("proof", cookie)):
            raise Unauthenticated("to act from this browser, open the link in the terminal")

    def _new_link(self) -> str:
        """After a `#` the key reaches no log, and fetching a preview does not use it up."""
        self._key = secrets.token_urlsafe(24)
        return f"{self._scheme}://{self._address}/#key={self._key}"

    def _signed(self, purpose: str, text: str) -> str:
        message = f"{purpose} {self.cookie_name} {text}".encode()
        return hmac.new(self._secret, message, "sha256").hexdigest()


class TokenAccess:
    """For a team. The cookie holds the visitor's token, so any replica can serve them."""

    takes_tokens = True
    session_seconds = _DAY_SECONDS

    def __init__(self, url: str) -> None:
        parts = urlsplit(url.lower())
        self._host = parts.netloc.removesuffix(":443" if parts.scheme == "https" else ":80")
        self._origin = f"{parts.scheme}://{self._host}"
        self.cookie_name = "__Host-runtally" if parts.scheme == "https" else "runtally"
        self._visitors: OrderedDict[str, Visitor] = OrderedDict()

    def first_link(self, address: str) -> str:
        return self._origin

    def origin_of(self, host: str) -> str | None:
        return self._origin if host == self._host else None

    async def sign_in(self, fields: Mapping[str, str]) -> Session:
        text = f"{fields.get('token', '').strip()}\n{fields.get('name', '').strip()}".encode()
        if len(text) > _LONGEST_SIGN_IN:
            raise InvalidArgument(f"a token and a name may have {_LONGEST_SIGN_IN:,} bytes")
        cookie = base64.b16encode(text).decode()
        await self.visitor(cookie)
        return Session(cookie)

    async def visitor(self, cookie: str) -> Visitor:
        """The services are asked every time, so that a revoked token opens nothing."""
        if visitor := self._visitors.get(cookie):
            self._visitors.move_to_end(cookie)
            await visitor.client.list(limit=1)
            return visitor
        client = await _client_for(cookie).__aenter__()
        try:
            await client.list(limit=1)
            visitor = self._visitors.setdefault(cookie, Visitor(client))
        finally:
            if visitor is None or visitor.client is not client:
                await client.__aexit__()
        if len(self._visitors) > _MOST_VISITORS:
            await self._visitors.popitem(last=False)[1].client.__aexit__()
        return visitor

    def check_proof(self, cookie: str, proof: str) -> None:
        """Whoever has this cookie has the token itself."""

    async def close(self) -> None:
        for visitor in self._visitors.values():
            await visitor.client.__aexit__()


def _client_for(cookie: str) -> AsyncClient:
    token = name = ""
    with suppress(ValueError):
        token, _, name = base64.b16decode(cookie).decode().partition("\n")
    # With no token, the client would fall back on this process's own.
    if not (token and token.isascii() and token.isprintable()) or " " in token:
        raise Unauthenticated("sign in with your token")
    return AsyncClient(token=token, user=name or "a visitor", on_warning=lambda _: None)


def _same(offered: str, expected: str) -> bool:
    return bool(expected) and hmac.compare_digest(offered.encode(), expected.encode())
