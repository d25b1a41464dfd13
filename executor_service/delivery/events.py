"""Outcomes as events, and accounting's records as outcomes again."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from executor_service.graph.outcomes import Completed, Ended, Failed, Skipped, Stopped, StopReason
from executor_service.graph.recovery import AttemptNote, Recorded
from executor_service.graph.text import sendable
from executor_service.lifecycle.run import Run
from runtally_api.accounting.v1 import events_pb2, usage_pb2
from runtally_api.accounting.v1.events_pb2 import (
    Event,
    NodeCompleted,
    NodeFailed,
    NodeStarted,
    NodeStopped,
)
from service_kit.masking import mask

# At four bytes a character, an event stays far below gRPC's 4 MiB.
_CHUNK_CHARACTERS = 64 * 1024
_ERROR_CHARACTERS = 8000

_TO_WIRE = {reason: getattr(events_pb2, f"STOP_REASON_{reason.name}") for reason in StopReason}
_FROM_WIRE = {number: reason for reason, number in _TO_WIRE.items()}
_read_note = msgspec.json.Decoder(AttemptNote).decode

EndPayload = NodeCompleted | NodeFailed | NodeStopped


def brief(text: str, characters: int = _ERROR_CHARACTERS) -> str:
    text = mask(text)
    if len(text) > characters:
        text = f"{text[: characters // 2]} ... {text[-characters // 2 :]}"
    return sendable(text)


def invocation_started(run: Run) -> Event:
    event = Event(run_id=run.id, invocation=run.invocation, sequence=1)
    event.time.FromNanoseconds(int(run.updated_at * 1e9))
    started = event.invocation_started
    started.workflow, started.cause = run.workflow, run.resume_state.cause
    started.labels.update(run.request.labels)
    started.source, started.project, started.user = "runtally", run.project, run.owner
    started.team = run.team
    started.parent_run_id, started.parent_node_id = run.parent_id or "", run.request.parent_node
    return event


def leading_chunks(output: str) -> Iterator[str]:
    """All of an output but the part that its node_completed carries."""
    for end in range(_CHUNK_CHARACTERS, len(output), _CHUNK_CHARACTERS):
        yield sendable(output[end - _CHUNK_CHARACTERS : end])


def write_end(event: Event, outcome: Completed | Failed | Stopped, sent: bool) -> EndPayload:
    if isinstance(outcome, Completed):
        completed = event.node_completed
        completed.output_chunks = chunks = max(len(outcome.output) - 1, 0) // _CHUNK_CHARACTERS
        completed.output = sendable(outcome.output[chunks * _CHUNK_CHARACTERS :])
        completed.structured, completed.session_id = outcome.structured, outcome.session_id
        return completed
    if isinstance(outcome, Failed):
        event.node_failed.error, event.node_failed.not_sent = brief(outcome.error), not sent
        return event.node_failed
    stopped = event.node_stopped
    stopped.reason, stopped.detail = _TO_WIRE[outcome.reason], brief(outcome.detail)
    stopped.not_sent = not sent
    return stopped


def write_note(payload: NodeStarted | EndPayload, note: AttemptNote) -> None:
    payload.fingerprint = note.fingerprint
    payload.resume_state = msgspec.json.encode(replace(note, fingerprint="")).decode()


def _note_in(record: usage_pb2.NodeRecord) -> AttemptNote:
    if record.resume_state:
        return replace(_read_note(record.resume_state), fingerprint=record.fingerprint)
    # Events of format 1 have all of it in the fingerprint: "ask", or FINGERPRINT[:ROUND].
    fingerprint, _, round_ = record.fingerprint.partition(":")
    return AttemptNote(fingerprint, ask_first=fingerprint == "ask", round=round_)


def recorded(record: usage_pb2.NodeRecord, output: str, earlier: Recorded | None) -> Recorded:
    outcome: Ended | None = None
    if record.state == usage_pb2.NODE_STATE_COMPLETED:
        outcome = Completed(output, record.structured, record.session_id)
    elif record.state == usage_pb2.NODE_STATE_FAILED:
        outcome = Failed(record.error)
    elif record.state == usage_pb2.NODE_STATE_STOPPED:
        outcome = Stopped(_FROM_WIRE[record.stop_reason], record.error)
    elif record.state == usage_pb2.NODE_STATE_SKIPPED:
        outcome = Skipped(record.error)
    return Recorded(
        outcome, record.invocation, _note_in(record), record.not_sent, earlier, record.session_id
    )
