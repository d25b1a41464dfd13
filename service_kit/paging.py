"""Page sizes, and opaque tokens that hold the position after which the next page starts."""

import base64
import json
from typing import Any

from service_kit.errors import InvalidArgument


def page_size(requested: int, *, default: int, maximum: int) -> int:
    if requested < 0:
        raise InvalidArgument(f"page_size is {requested}; it cannot be negative")
    return min(requested or default, maximum)


def encode_page_token(*position: str | int | float) -> str:
    return base64.urlsafe_b64encode(json.dumps(position).encode()).decode()


def decode_page_token(token: str, *types: type) -> tuple[Any, ...] | None:
    """The position, whose parts have these types, or None for the first page."""
    if not token:
        return None
    try:
        position = json.loads(base64.b64decode(token, b"-_", validate=True))
    except (ValueError, RecursionError):
        position = None
    if (
        not isinstance(position, list)
        or tuple(map(type, position)) != types
        or not all(map(_is_storable, position))
    ):
        raise InvalidArgument("page_token is not one that this method gave out; start without one")
    return tuple(position)


def _is_storable(part: str | int | float) -> bool:
    if isinstance(part, str):
        return not any(char == "\0" or "\ud800" <= char <= "\udfff" for char in part)
    return -(2**63) <= part < 2**63
