"""Decodes OTLP's protobuf encoding."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from accounting_service.otlp.limits import check_protobuf_fields
from accounting_service.otlp.records import Attributes, Record, Resource
from service_kit.errors import InvalidArgument

Request = TypeVar("Request", ExportLogsServiceRequest, ExportTraceServiceRequest)

_SCALARS = frozenset({"string_value", "int_value", "double_value", "bool_value"})


def logs(body: bytes) -> Iterator[Record]:
    for group in _parse(ExportLogsServiceRequest, body).resource_logs:
        resource = Resource(_attributes(group.resource.attributes))
        for scoped in group.scope_logs:
            scope = scoped.scope.name
            for log in filter(_has_attributes, scoped.log_records):
                time = log.time_unix_nano or log.observed_time_unix_nano
                yield Record(resource, scope, log.event_name, _attributes(log.attributes), time)


def spans(body: bytes) -> Iterator[Record]:
    for group in _parse(ExportTraceServiceRequest, body).resource_spans:
        resource = Resource(_attributes(group.resource.attributes))
        for scoped in group.scope_spans:
            scope = scoped.scope.name
            for span in filter(_has_attributes, scoped.spans):
                yield Record(
                    resource,
                    scope,
                    span.name,
                    _attributes(span.attributes),
                    span.end_time_unix_nano or span.start_time_unix_nano,
                    span.trace_id.hex(),
                    span.span_id.hex(),
                    span.parent_span_id.hex(),
                    span.start_time_unix_nano,
                    failed=span.status.code == Status.STATUS_CODE_ERROR,
                )


def _parse(kind: type[Request], body: bytes) -> Request:
    try:
        check_protobuf_fields(body, kind.DESCRIPTOR)
        return kind.FromString(body)
    except DecodeError as error:
        raise InvalidArgument(f"the request is not a protobuf {kind.__name__}") from error


def _has_attributes(record: LogRecord | Span) -> bool:
    return bool(record.attributes)


def _attributes(pairs: Iterable[KeyValue]) -> Attributes:
    return Attributes(
        (pair.key, getattr(pair.value, kind))
        for pair in pairs
        if (kind := pair.value.WhichOneof("value")) and kind in _SCALARS
    )
