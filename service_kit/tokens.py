"""Bearer tokens: the one that this process presents, and those that a server accepts."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Callable, Mapping
from itertools import takewhile
from pathlib import Path

from service_kit.callers import Caller, Grant, Role, Roles
from service_kit.environment import hide, variable
from service_kit.errors import InvalidArgument, PermissionDenied, Unauthenticated
from service_kit.home import create_private_file, home_dir
from service_kit.logs import get_logger
from service_kit.watched_file import Watched, read_file

_ROLES = list(Role)
_NAME = re.compile("[^\"',=*\ufffd]{1,100}")
_DIGEST = "sha256:([0-9a-fA-F]{64})"


def _local_token_file() -> Path:
    """Where a server that was given no token keeps its own, and a local client finds it."""
    return home_dir() / "token"


def own_token(*, local: bool) -> Callable[[], str] | None:
    """Gives the current token: RUNTALLY_TOKEN, else the one in RUNTALLY_TOKEN_FILE.

    The generated one comes last, and only for a `local` peer, so that it never leaves the machine.
    """
    if token := variable("RUNTALLY_TOKEN").strip():
        checked_token(token, "RUNTALLY_TOKEN")
        return lambda: token
    if named := variable("RUNTALLY_TOKEN_FILE"):
        return Watched(lambda: _first_token(Path(named))).get
    if not local:
        return None
    # A local server may generate the file after this client has started.
    path = _local_token_file()
    return lambda: _first_token(path) if path.exists() else ""


def checked_token(token: str, source: str) -> str:
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise InvalidArgument(f"{source}: a token is printable ASCII without spaces")
    hide(token)
    return token


def read_tokens(path: Path) -> dict[str, Grant]:
    """Each line is `TOKEN ROLE [user=NAME] [team=NAME]`. A token alone may do everything."""
    tokens = {}
    lines = read_file(path).decode("utf-8-sig", errors="replace").splitlines()
    for number, line in enumerate(lines, 1):
        words = list(takewhile(lambda word: not word.startswith("#"), line.split()))
        if not words:
            continue
        # Errors never quote the line: with its words swapped, the role would be the token.
        where = f"{path}:{number}"
        token, role, *names = words if len(words) > 1 else [*words, Role.OPERATE]
        # `TOKEN:read` must not pass as one token that may do everything.
        if role.lower() not in _ROLES or re.split("[:,;=]", token)[-1].lower() in _ROLES:
            raise InvalidArgument(f"{where}: write a token, a space, then one of {', '.join(Role)}")
        if token.startswith("sha256:") and not re.fullmatch(_DIGEST, token):
            raise InvalidArgument(f"{where}: a SHA-256 digest is 64 hex digits")
        if token in tokens:
            raise InvalidArgument(f"{where}: this token is on an earlier line too")
        tokens[checked_token(token, where)] = _grant(Role(role.lower()), names, where)
    return tokens


def _grant(role: Role, words: list[str], where: str) -> Grant:
    names: dict[str, str] = {}
    for word in words:
        key, _, name = word.partition("=")
        if key not in ("user", "team") or key in names:
            raise InvalidArgument(f"{where}: after the role, write only user=NAME and team=NAME")
        if not (_NAME.fullmatch(name) and name.isprintable()):
            raise InvalidArgument(
                f"{where}: a {key} is 1 to 100 characters of UTF-8, with no quote, comma, = or *"
            )
        names[key] = name
    if role is Role.RUN:
        if not names:
            raise InvalidArgument(f"{where}: the role run needs team=NAME or user=NAME")
        names.setdefault("team", names.get("user", ""))
    return Grant(role, **names)


def _first_token(path: Path) -> str:
    for token in read_tokens(path):
        return token
    raise InvalidArgument(f"{path} holds no token")


class Guard:
    """Decides whether a caller's token allows a method."""

    def __init__(self, accepted: Callable[[], Mapping[str, Grant]]) -> None:
        self._digests = Watched(
            lambda: [(_accepted_digest(token), grant) for token, grant in accepted().items()]
        )

    def check(self, headers: Mapping[str, str], allowed: Roles) -> Caller:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated(
                "no token was sent; set RUNTALLY_TOKEN, or send `authorization: Bearer TOKEN`"
            )
        # Digests have one length, and all are compared, so the time taken tells nothing.
        offered = _digest(token.strip())
        found = [each for known, each in self._digests.get() if hmac.compare_digest(known, offered)]
        if not found:
            raise Unauthenticated("the server does not accept this token; check RUNTALLY_TOKEN")
        if (role := found[0].role) not in allowed:
            *others, last = (each for each in Role if each in allowed)
            needed = f"{', '.join(others)} or {last}" if others else last
            raise PermissionDenied(f"this needs the role {needed}, and the token has {role}")
        return Caller.of(found[0], headers)


def server_guard() -> Guard:
    """Accepts the tokens in RUNTALLY_ACCEPTED_TOKENS_FILE, else this process's own for every role.

    If there is none, one is generated.
    """
    if named := variable("RUNTALLY_ACCEPTED_TOKENS_FILE"):
        _first_token(Path(named))  # Later an empty file revokes all; at the start it is a mistake.
        return Guard(lambda: read_tokens(Path(named)))
    if given := own_token(local=False):
        return Guard(lambda: {given(): Grant()})
    path = _local_token_file()
    create_private_file(path, f"{secrets.token_urlsafe(32)}\n".encode())
    get_logger(__name__).info("using_local_token", path=path)
    return Guard(lambda: {_first_token(path): Grant()})


def _accepted_digest(entry: str) -> bytes:
    """A server that is given only `sha256:HEX` holds nothing that a node could call it with."""
    given = re.fullmatch(_DIGEST, entry)
    return bytes.fromhex(given[1]) if given else _digest(entry)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
