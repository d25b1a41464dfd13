"""A page of a list ends at its size, or before a client would refuse it as too large."""

from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message

from service_kit.paging import encode_page_token

MAX_PAGE_BYTES = 3 * 2**20
# The tag and length that come with each item.
ITEM_OVERHEAD_BYTES = 8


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
