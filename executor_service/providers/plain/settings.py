"""A plain API's key and address, checked here because the libraries' errors quote the key."""

from contextlib import suppress

import httpx2

from executor_service.providers.request import Request
from service_kit.errors import InvalidArgument

_PORTS = range(2**16)


def credential(request: Request, variable: str) -> str:
    """A file saved with CRLF leaves a line end on it."""
    value = request.variable(variable).strip()
    if not (value.isascii() and value.isprintable()):
        raise InvalidArgument(f"{variable} holds a line break or a character that is not ASCII")
    return value


def api_key(request: Request, key_variable: str, url_variable: str) -> str:
    """A server of one's own may need no key, but the libraries insist on one."""
    return credential(request, key_variable) or (
        "unused" if base_url(request, url_variable) else ""
    )


def base_url(request: Request, variable: str) -> str:
    """Empty if it is not set."""
    text = request.variable(variable).strip()
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(text)
        if not text or (url.scheme in ("http", "https") and url.host and (url.port or 0) in _PORTS):
            return text
    raise InvalidArgument(f"{variable} is not a valid http:// or https:// URL")
