"""Bounds on a request, checked before it is decoded."""

import zlib

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from service_kit.errors import InvalidArgument, ResourceExhausted

MAX_REQUEST_BYTES = 32 * 2**20
# An empty span takes 2 bytes to send and about 200 to hold, so size alone does not bound memory.
MAX_PARTS = 1_000_000
# They are stored in one transaction, which other writers wait for.
MAX_USAGE_RECORDS = 10_000

_FIXED_BYTES_BY_WIRE_TYPE = {1: 8, 5: 4}
_VARINT, _LENGTH_DELIMITED = 0, 2


def check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise ResourceExhausted(
            f"the request is larger than {MAX_REQUEST_BYTES // 2**20} MiB; send smaller batches"
        )


def check_parts(parts: int) -> None:
    if parts > MAX_PARTS:
        raise ResourceExhausted(
            f"the request has more than {MAX_PARTS:,} fields; send smaller batches"
        )


def check_usage_records(records: int) -> None:
    if records > MAX_USAGE_RECORDS:
        raise ResourceExhausted(
            f"the request has more than {MAX_USAGE_RECORDS:,} responses; send smaller batches"
        )


def gunzip(body: bytes) -> bytes:
    unpacker = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    try:
        plain = unpacker.decompress(body, MAX_REQUEST_BYTES + 1)
    except zlib.error as error:
        raise InvalidArgument(f"the body is not valid gzip: {error}") from error
    check_size(len(plain))
    if not unpacker.eof or unpacker.unused_data:
        raise InvalidArgument("the body is not one whole gzip stream")
    return plain


def check_protobuf_fields(body: bytes, message: Descriptor) -> None:
    """Counts the fields without building them, which the protobuf library cannot do."""
    if len(body) <= 2 * MAX_PARTS:
        return
    fields, unread = 0, [(message, 0, len(body))]
    while unread:
        message, at, end = unread.pop()
        known = message.fields_by_number
        while at < end:
            fields += 1
            check_parts(fields)
            tag, at = _varint(body, at)
            wire_type = tag & 7
            if wire_type == _LENGTH_DELIMITED:
                length, at = _varint(body, at)
                if (field := known.get(tag >> 3)) and field.message_type:
                    unread.append((field.message_type, at, at + length))
                at += length
            elif wire_type == _VARINT:
                _, at = _varint(body, at)
            elif wire_type in _FIXED_BYTES_BY_WIRE_TYPE:
                at += _FIXED_BYTES_BY_WIRE_TYPE[wire_type]
            else:
                raise DecodeError("unknown wire type")


def _varint(body: bytes, at: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = shift = 0
    for byte in body[at : at + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at + shift // 7
    raise DecodeError("a number has no end")
