"""OTLP's three Export methods. Each answers once what it found has been committed."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from accounting_service.ledger.reports import LEFT_OUT_WHOLE
from accounting_service.otlp import from_json, from_protobuf
from accounting_service.otlp.agents import observe_logs
from accounting_service.otlp.limits import check_size, gunzip
from accounting_service.otlp.observations import Observations
from accounting_service.otlp.records import Record
from accounting_service.otlp.spans import SpanObserver
from accounting_service.rpc.intake import Intake
from runtally_api.accounting.v1 import accounting_pb2 as pb
from service_kit.callers import MAY_RECORD, Caller
from service_kit.logs import get_logger
from service_kit.service import Service

log = get_logger(__name__)

Decoder = Callable[[bytes], Iterable[Record]]


@dataclass(frozen=True)
class Signal:
    service: ServiceDescriptor
    # The field of `partial_success` that counts what was rejected.
    rejected_field: str
    from_protobuf: Decoder
    from_json: Decoder
    observe: Callable[[Iterable[Record]], Observations]


def _unread(_body: bytes) -> Iterable[Record]:
    return ()


def _signals() -> dict[str, Signal]:
    """By the last part of the HTTP path."""
    return {
        "logs": Signal(
            logs_service_pb2.DESCRIPTOR.services_by_name["LogsService"],
            "rejected_log_records",
            from_protobuf.logs,
            from_json.logs,
            observe_logs,
        ),
        "traces": Signal(
            trace_service_pb2.DESCRIPTOR.services_by_name["TraceService"],
            "rejected_spans",
            from_protobuf.spans,
            from_json.spans,
            SpanObserver().observe,
        ),
        # Metrics repeat the logs, with no ids. A sender that is refused logs that every minute.
        "metrics": Signal(
            metrics_service_pb2.DESCRIPTOR.services_by_name["MetricsService"],
            "rejected_data_points",
            _unread,
            _unread,
            lambda _records: Observations(),
        ),
    }


class Receiver:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self.signals = _signals()
        # With one thread, only one request at a time is held in its decoded form.
        self._decoding = ThreadPoolExecutor(1, "otlp")

    def close(self) -> None:
        self._decoding.shutdown(wait=False, cancel_futures=True)

    def grpc_services(self, host: Service) -> list[Service]:
        return [
            replace(
                host,
                descriptor=signal.service,
                servicer=_Servicer(self, signal),
                roles={"Export": MAY_RECORD},
                raw_requests=True,
            )
            for signal in self.signals.values()
        ]

    async def export(
        self,
        signal: Signal,
        body: bytes,
        caller: Caller,
        *,
        is_json: bool = False,
        gzipped: bool = False,
    ) -> Message:
        check_size(len(body))

        def observe() -> Observations:
            plain = gunzip(body) if gzipped else body
            return signal.observe((signal.from_json if is_json else signal.from_protobuf)(plain))

        found = await asyncio.get_running_loop().run_in_executor(self._decoding, observe)
        if found.all:
            await self._record(found, caller)
        response = GetMessageClass(signal.service.methods_by_name["Export"].output_type)()
        if not found.rejected:
            return response
        count, reason = found.rejected.total(), found.rejected.most_common(1)[0][0]
        log.warning("telemetry_rejected", count=count, reason=reason)
        partial_success = {signal.rejected_field: count, "error_message": reason}
        return ParseDict({"partial_success": partial_success}, response)

    async def _record(self, found: Observations, caller: Caller) -> None:
        """Stores the events, and adds what the ledger refused to `found.rejected`."""
        request = pb.RecordEventsRequest(events=[each.event for each in found.all])
        answer = await self._intake.submit(request, caller)
        for problem in answer.problems:
            if answer.verdicts[problem.index] == pb.VERDICT_INVALID:
                found.rejected[problem.message] += found.all[problem.index].records
            else:
                # With a count of 0, OTLP takes the message as a warning.
                found.rejected[problem.message] += problem.message.startswith(LEFT_OUT_WHOLE)


@dataclass(frozen=True)
class _Servicer:
    receiver: Receiver
    signal: Signal

    async def Export(self, body: bytes, caller: Caller) -> Message:
        return await self.receiver.export(self.signal, body, caller)
