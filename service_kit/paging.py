"""Page sizes, and opaque tokens that hold the position after which the next page starts."""

import base64
import json
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message

from service_kit.errors import InvalidArgument

# A page ends at its size, or before a client would refuse it as too large.
MAX_PAGE_BYTES = 3 * 2**20
# The tag and length that come with each item.
ITEM_OVERHEAD_BYTES = 8


def page_size(requested: int, *, default: int, maximum: int) -> int:
    if requested < 0:
        raise InvalidArgument(f"page_size is {requested}; it cannot be negative")
    return min(requested or default, maximum)


def fill_page(page: Any, items: Iterable[tuple[tuple[Any, ...], Message]], size: int) -> str:
    """Appends the items, each given with its position. Returns the next page's token, if any."""
    total_bytes = 0
    last: tuple[Any, ...] = ()
    for count, (position, item) in enumerate(items):
        total_bytes += item.ByteSize() + ITEM_OVERHEAD_BYTES
        if count == size or (count and total_bytes > MAX_PAGE_BYTES):
            return encode_page_token(*last)
        page.append(item)
        last = position
    return ""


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
