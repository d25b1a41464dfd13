"""Decodes OTLP's JSON encoding, which has ids in hex where protobuf's own JSON has base64.

Only the fields named here are built. Any of them may be null, and a number may be a string.
"""

import re
from collections.abc import Iterator

import msgspec

from accounting_service.otlp.limits import MAX_PARTS, check_parts
from accounting_service.otlp.records import Attributes, Record, Resource
from service_kit.errors import InvalidArgument

# JavaScript writes half a character where it shortens a text in the middle of an emoji.
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)
_ERROR_STATUSES = (2, "2", "STATUS_CODE_ERROR")


class _Object(msgspec.Struct, rename="camel", gc=False):
    pass


class _Value(_Object):
    string_value: str | None = None
    int_value: int | float | str | None = None
    double_value: float | str | None = None
    bool_value: bool | None = None


class _Pair(_Object):
    key: str | None = None
    value: _Value | None = None


class _Described(_Object):
    name: str | None = None
    attributes: list[_Pair] | None = None


class _Log(_Described):
    event_name: str | None = None
    time_unix_nano: int | None = None
    observed_time_unix_nano: int | None = None


class _Status(_Object):
    code: int | str | None = None


class _Span(_Described):
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    start_time_unix_nano: int | None = None
    end_time_unix_nano: int | None = None
    status: _Status | None = None


class _Scoped(_Object):
    scope: _Described | None = None
    log_records: list[_Log] | None = None
    spans: list[_Span] | None = None


class _Group(_Object):
    resource: _Described | None = None
    scope_logs: list[_Scoped] | None = None
    scope_spans: list[_Scoped] | None = None


class _Request(_Object):
    resource_logs: list[_Group] | None = None
    resource_spans: list[_Group] | None = None


def logs(body: bytes) -> Iterator[Record]:
    for group in _parse(body).resource_logs or ():
        resource = Resource(_attributes(group.resource))
        for scoped in group.scope_logs or ():
            for log in filter(_has_attributes, scoped.log_records or ()):
                time = log.time_unix_nano or log.observed_time_unix_nano or 0
                yield Record(resource, _scope(scoped), log.event_name or "", _attributes(log), time)


def spans(body: bytes) -> Iterator[Record]:
    for group in _parse(body).resource_spans or ():
        resource = Resource(_attributes(group.resource))
        for scoped in group.scope_spans or ():
            for span in filter(_has_attributes, scoped.spans or ()):
                yield Record(
                    resource,
                    _scope(scoped),
                    span.name or "",
                    _attributes(span),
                    span.end_time_unix_nano or span.start_time_unix_nano or 0,
                    _hex_id(span.trace_id),
                    _hex_id(span.span_id),
                    _hex_id(span.parent_span_id),
                    span.start_time_unix_nano or 0,
                    failed=bool(span.status and span.status.code in _ERROR_STATUSES),
                )


def _parse(body: bytes) -> _Request:
    check_parts(body.count(b"{"))
    body, replaced = _LONE_SURROGATE.subn(rb"\\ufffd", body, count=MAX_PARTS + 1)
    check_parts(replaced)
    try:
        return msgspec.json.decode(body, type=_Request, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidArgument(f"the request is not OTLP's JSON: {error}") from error
    except RecursionError as error:
        raise InvalidArgument("the request's JSON is nested too deeply") from error


def _scope(scoped: _Scoped) -> str:
    return (scoped.scope and scoped.scope.name) or ""


def _hex_id(text: str | None) -> str:
    try:
        return bytes.fromhex(text or "").hex()
    except ValueError as error:
        raise InvalidArgument("in OTLP's JSON, trace and span ids are written in hex") from error


def _has_attributes(record: _Described) -> bool:
    return bool(record.attributes)


def _attributes(owner: _Described | None) -> Attributes:
    return Attributes(
        (pair.key, value)
        for pair in (owner and owner.attributes) or ()
        if pair.key and pair.value
        for value in msgspec.structs.astuple(pair.value)
        if value is not None
    )
