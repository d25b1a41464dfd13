"""Turns what a recorder is told into numbered events on disk."""

import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from accounting_service.ledger.entries import admit
from executor_service.delivery.events import brief, leading_chunks, write_end
from executor_service.graph.outcomes import Completed
from runtally.client.values import message_of
from runtally.recorder.spool import Spool
from runtally_api.accounting.v1 import events_pb2 as pb
from runtally_api.accounting.v1.events_pb2 import Event, Usage
from service_kit.errors import FailedPrecondition

# How a recorder's first event begins its `cause`.
CAUSE = "recorder "


@dataclass(frozen=True)
class Attempt:
    node_id: str
    iteration: str
    number: int

    def event(self) -> Event:
        return message_of(
            Event, node_id=self.node_id, iteration=self.iteration, attempt=self.number
        )


class Journal:
    """One invocation of a run. Each method returns once its events are on disk."""

    def __init__(
        self, spool: Spool, writer: str, run_id: str, on_written: Callable[[], object]
    ) -> None:
        self.writer = writer
        self._spool, self._run_id, self._on_written = spool, run_id, on_written
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._sequence = 0
        self._attempts: Counter[tuple[str, str]] = Counter()
        self._ended = False

    def start(
        self, workflow: str, labels: Mapping[str, str], parent_run_id: str, project: str, user: str
    ) -> None:
        # No other writer's first event equals this one, so storing it claims the invocation.
        started = message_of(
            pb.InvocationStarted,
            workflow=workflow,
            labels=labels,
            parent_run_id=parent_run_id,
            parent_node_id=parent_run_id and (workflow or self._run_id),
            cause=f"{CAUSE}{self.writer}",
            will_end=True,
            project=project,
            user=user,
        )
        self._write(message_of(Event, run_id=self._run_id, invocation_started=started))

    def end(self, error: BaseException | None) -> None:
        ended = pb.InvocationEnded(status="completed")
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            ended.status = "failed" if isinstance(error, Exception | SystemExit) else "cancelled"
            ended.error = _described(error)
        self._write(Event(invocation_ended=ended))

    def response(self, node_id: str, usages: list[Usage]) -> None:
        # In an iteration of its own, it does not pass for a repeat of the node's earlier work.
        event = Attempt(node_id, uuid.uuid4().hex[:16], 1).event()
        event.node_completed.responses.extend(usages)
        event.node_completed.all_reported = True
        self._write(event)

    def start_attempt(self, node_id: str, iteration: str, spends_nothing: bool) -> Attempt:
        with self._lock:
            self._attempts[node_id, iteration] += 1
            attempt = Attempt(node_id, iteration, self._attempts[node_id, iteration])
        event = attempt.event()
        # With a provider, an attempt that ends without usage is unknown rather than free.
        event.node_started.kind = "step"
        event.node_started.provider = "" if spends_nothing else "external"
        self._write(event)
        return attempt

    def report(self, attempt: Attempt, usages: list[Usage]) -> None:
        for usage in usages:
            usage.response_id = usage.response_id or uuid.uuid4().hex
        event = attempt.event()
        event.usage_reported.responses.extend(usages)
        self._write(event)

    def end_attempt(self, attempt: Attempt, output: object, error: BaseException | None) -> None:
        event = attempt.event()
        events = [event]
        if error is None:
            # A reply that only calls tools has None for its text, and its step has still completed.
            events = completion(event, "" if output is None else str(output))
            event.node_completed.all_reported = True
        elif isinstance(error, Exception):
            # The error may have cut a response off, so `all_reported` stays unset.
            event.node_failed.error = _described(error)
        else:
            event.node_stopped.reason = pb.STOP_REASON_CANCELLED
            event.node_stopped.detail = _described(error)
        self._write(*events)

    def _write(self, *events: Event) -> None:
        if os.getpid() != self._process:
            raise FailedPrecondition("a recorder cannot cross a fork; open one in each process")
        with self._lock:
            if self._ended:
                raise FailedPrecondition("the recorder is closed; record inside its `with` block")
            for sequence, event in enumerate(events, self._sequence + 1):
                # The real invocation is chosen on delivery.
                event.run_id, event.invocation, event.sequence = self._run_id, 1, sequence
                event.time.FromNanoseconds(time.time_ns())
                # What accounting would refuse later is refused now, while the caller can hear it.
                admit(event, 0)
            self._spool.append(self.writer, events)
            self._sequence += len(events)
            self._ended = events[-1].HasField("invocation_ended")
        self._on_written()


def completion(event: Event, output: str, *, structured: bool = False) -> list[Event]:
    """Makes `event` a node_completed, and puts before it the chunks that a large output needs."""
    chunks = [Event(output_chunk=pb.OutputChunk(text=text)) for text in leading_chunks(output)]
    for chunk in chunks:
        chunk.MergeFrom(event)
    write_end(event, Completed(output, structured), sent=True)
    return [*chunks, event]


def _described(error: BaseException) -> str:
    return brief(f"{type(error).__name__}: {error}".removesuffix(": "))
