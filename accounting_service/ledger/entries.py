"""An event as the ledger holds it: checked, timed, and with its usage validated."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec import Struct

from accounting_service.ledger.names import (
    MAX_RUN_ID_BYTES,
    check_id,
    check_node,
    check_run_id,
    tidy_name,
)
from accounting_service.ledger.periods import read_time
from accounting_service.ledger.reports import AGGREGATE, Report, response_id_of, validate
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.errors import InvalidArgument
from service_kit.run_ids import is_executors

# Leaves room for what ListEvents adds, inside the 4 MiB that a gRPC client accepts.
MAX_EVENT_BYTES = 4 * 2**20 - 2**16
MAX_LABELS = 64
MAX_NOTES = 20
MAX_SESSION_ID_BYTES = 240
SESSION_RUN_PREFIX = "session:"
MAIN_AGENT = "main"

ABSURD_TIME = "the event's time is not in the years 1970 to 9998, so its arrival is used"

_ABOUT_THE_RUN = frozenset(
    {"invocation_started", "invocation_ended", "event_lost", "session_observed"}
)
_WITH_AGGREGATE = frozenset({"node_completed", "node_failed"})
_WITH_RESPONSES = _WITH_AGGREGATE | {"node_stopped", "usage_reported", "session_observed"}


class Sender(NamedTuple):
    """The names of a token. At least one is set."""

    user: str
    team: str


class Entry(Struct, gc=False):
    run_id: str
    invocation: int
    sequence: int
    # Empty if the event is about the run.
    node_id: str
    iteration: str
    attempt: int
    # The name of the payload's field, and its message.
    kind: str
    payload: Any
    time: int
    body: bytes
    reports: Sequence[Report] = ()
    absurd_time: bool = False
    # Set once its output is pruned: the digest of the event as it was.
    digest: bytes | None = None
    # Set on a session_observed only: the node that its responses count under.
    agent: str = ""
    sender: Sender | None = None


def admit(event: Event, arrival: int) -> Entry:
    """Raises InvalidArgument for an event that cannot be stored."""
    entry = entry_of(event, arrival, event.SerializeToString())
    if entry.agent:
        _admit_observed(event, entry)
    check_run_id(entry.run_id)
    if entry.sender and is_executors(entry.run_id):
        raise InvalidArgument(
            "this run is an executor's; to add usage to it, begin another with it as parent_run_id"
        )
    if not entry.invocation or not entry.sequence:
        raise InvalidArgument("invocation and sequence are required, and are numbered from 1")
    if len(entry.body) > MAX_EVENT_BYTES:
        raise InvalidArgument(
            f"the event is larger than {MAX_EVENT_BYTES} bytes; send its output as chunks"
        )
    kind, payload = entry.kind, entry.payload
    if kind not in _ABOUT_THE_RUN:
        check_node(entry.node_id, entry.iteration)
    elif kind == "invocation_started":
        check_id("parent_run_id", payload.parent_run_id, MAX_RUN_ID_BYTES, required=False)
        if len(payload.labels) > MAX_LABELS:
            raise InvalidArgument(f"a run may have at most {MAX_LABELS} labels")
    if kind == "usage_reported" and payload.attempt_invocation and not entry.attempt:
        raise InvalidArgument("attempt_invocation needs the event's attempt")
    if event.HasField("time"):
        time = read_time(event.time)
        if time is None:
            entry.absurd_time = True
        else:
            entry.time = time
    return entry


def _admit_observed(event: Event, entry: Entry) -> None:
    """Its sequence is a placeholder until it is stored."""
    observed = entry.payload
    if entry.run_id or entry.invocation or entry.sequence:
        raise InvalidArgument("leave run_id, invocation and sequence unset on a session_observed")
    check_id("session_id", observed.session_id, MAX_SESSION_ID_BYTES)
    check_id("parent_session_id", observed.parent_session_id, MAX_SESSION_ID_BYTES, required=False)
    check_id("source", observed.source, MAX_RUN_ID_BYTES)
    check_node(entry.agent, "")
    if not event.HasField("time") or read_time(event.time) is None:
        raise InvalidArgument("a session_observed needs a time in the years 1970 to 9998")
    if len(observed.labels) > MAX_LABELS:
        raise InvalidArgument(f"a run may have at most {MAX_LABELS} labels")
    if not all(usage.response_id for usage in observed.responses):
        raise InvalidArgument("each response of a session_observed needs a response_id")
    entry.run_id, entry.invocation, entry.sequence = SESSION_RUN_PREFIX + observed.session_id, 1, 1


def entry_of(event: Event, time: int, body: bytes) -> Entry:
    kind = event.WhichOneof("payload")
    if kind is None:
        raise InvalidArgument("the event has no payload, such as node_completed")
    entry = Entry(
        event.run_id,
        event.invocation,
        event.sequence,
        "" if kind in _ABOUT_THE_RUN else event.node_id,
        event.iteration,
        event.attempt,
        kind,
        getattr(event, kind),
        time,
        body,
    )
    if kind == "session_observed":
        entry.agent = event.node_id or MAIN_AGENT
    if event.HasField("sender"):
        entry.sender = Sender(tidy_name(event.sender.user), tidy_name(event.sender.team))
    return entry


def reports_in(entry: Entry) -> Sequence[Report]:
    if entry.kind not in _WITH_RESPONSES:
        return ()
    payload = entry.payload
    reports = [
        validate(usage, response_id_of(usage, position), entry.time)
        for position, usage in enumerate(payload.responses[:])
    ]
    if entry.kind in _WITH_AGGREGATE and payload.HasField("usage"):
        reports.append(validate(payload.usage, AGGREGATE, entry.time))
    return reports


def models_in(entry: Entry) -> list[str]:
    """The models that its usage names, or that of the call that it starts."""
    payload = entry.payload
    if entry.kind not in _WITH_RESPONSES:
        return [payload.model] if entry.kind == "node_started" and payload.provider else []
    final = [payload.usage] if entry.kind in _WITH_AGGREGATE else []
    return [usage.model for usage in (*payload.responses, *final) if usage.model]


def left_out(entry: Entry) -> list[str]:
    problems = [report.problem for report in entry.reports if report.problem]
    return [ABSURD_TIME, *problems] if entry.absurd_time else problems


def content_digest(body: bytes) -> bytes:
    """Of everything but the time. It stands in for an event whose output has been pruned."""
    event = Event.FromString(body)
    event.ClearField("time")
    return sha256(event.SerializeToString(deterministic=True)).digest()


def is_duplicate(offered: bytes, stored: bytes, stored_digest: bytes | None) -> bool:
    """Whether two events of one identity say the same. A time counts only if both give one."""
    if stored_digest is None and offered == stored:
        return True
    first, second = Event.FromString(offered), Event.FromString(stored)
    if first.HasField("time") and second.HasField("time") and first.time != second.time:
        return False
    return content_digest(offered) == (stored_digest or content_digest(stored))


def output_of(event: Event) -> str:
    return event.node_completed.output or event.output_chunk.text


def blank_output(event: Event) -> None:
    if event.HasField("node_completed"):
        event.node_completed.ClearField("output")
    elif event.HasField("output_chunk"):
        event.output_chunk.ClearField("text")
