"""Stored values as bytes: MessagePack, which is small and quick, or JSON where that cannot do.

An amount of money can be beyond MessagePack's 64 bits. Older rows are JSON whatever they hold.
"""

from collections.abc import Callable
from typing import TypeVar

from msgspec import json, msgpack

T = TypeVar("T")


def encode(value: object) -> bytes:
    """`value` is a list or a ledger.sums.Stored."""
    try:
        return msgpack.encode(value)
    except OverflowError:
        return json.encode(value)


def decoder(kind: type[T]) -> Callable[[bytes], T]:
    from_json, from_msgpack = json.Decoder(kind).decode, msgpack.Decoder(kind).decode
    # No array starts with this byte in MessagePack.
    return lambda data: from_json(data) if data.startswith(b"[") else from_msgpack(data)
