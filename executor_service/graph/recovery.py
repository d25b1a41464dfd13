"""What a run that goes on does with the results that it recorded before."""

from __future__ import annotations

from msgspec import Struct, field
from msgspec.structs import replace

from executor_service.graph.model import Control, Node
from executor_service.graph.outcomes import Completed, Ended, Skipped, Stopped, StopReason

# Stops that say nothing about the node itself: it was in flight, and may have had effects.
INTERRUPTIONS = (StopReason.SHUTDOWN, StopReason.CANCELLED, StopReason.LEASE_LOST)


class AttemptNote(Struct, frozen=True, omit_defaults=True):
    """What is recorded with an attempt, so that a later invocation knows what to make of it."""

    # A hash of what the node's result is made from.
    fingerprint: str = ""
    # If it is left in flight, it runs again only when a person asks.
    ask_first: bool = False
    # It failed, and another try was to follow.
    will_retry: bool = False
    # A budget stopped it along with its whole run, which says nothing about the node itself.
    stopped_with_run: bool = False
    # Of a Control node: the invocation in which its round began. Only the bodies and sub-runs of
    # the same round are restored. Empty once a loop has used up its iterations.
    round: str = ""
    # Of a Control node: like the fingerprint, but without the node's own definition.
    above: str = ""
    # Of a call that can be continued: a hash of its prompt and inputs.
    call: str = ""
    # When a Control node's round began, or since when a call's provider has been refusing it.
    since: float = 0.0
    # When a call that waits for its provider is to be tried again.
    retry_at: float = 0.0
    # Its number among all the attempts of a run that has `max_work_units`.
    unit: int = 0


class Recorded(Struct, frozen=True):
    """A node's latest attempt. `outcome` is None if only its start is recorded."""

    outcome: Ended | None
    invocation: int
    note: AttemptNote
    not_sent: bool = False
    # If this attempt was skipped or not sent, the latest one that really ran.
    earlier: Recorded | None = None
    session_id: str = ""

    @property
    def last_sent(self) -> Recorded | None:
        return self.earlier if self.not_sent or isinstance(self.outcome, Skipped) else self

    @property
    def was_in_flight(self) -> bool:
        if isinstance(self.outcome, Stopped):
            return self.outcome.reason in INTERRUPTIONS or self.note.stopped_with_run
        return self.outcome is None


class Snapshot(Struct, frozen=True):
    """What accounting has recorded of a run's nodes."""

    # By ledger id and iteration.
    records: dict[tuple[str, str], Recorded]
    missing_events: int = 0
    # The nodes that completed and whose output is gone. They have no record.
    pruned: list[tuple[str, str]] = field(default_factory=list)


class Recovery(Struct, frozen=True):
    """The invocations from which on each kind of result stands."""

    # A person resumed the run: earlier failures and attempts left in flight are tried again, and
    # `always_run` nodes run again.
    resumed_in: int = 0
    # A person resumed it after it failed: earlier timeouts and supersedes are tried again too.
    retried_in: int = 0
    # It was resumed or a gate was answered: failed scripts run again.
    refreshed_in: int = 0
    # A person resumed it with `fresh`: earlier calls are not continued.
    afresh_in: int = 0


def note_at_end(note: AttemptNote, outcome: Ended, runs_stop: Stopped | None) -> AttemptNote:
    """`runs_stop` is why all the nodes of the run were stopped, if they were."""
    stops = (outcome, runs_stop)
    with_run = all(isinstance(each, Stopped) and each.reason is StopReason.BUDGET for each in stops)
    return replace(note, stopped_with_run=True) if with_run else note


def still_stands(
    record: Recorded, node: Node, fingerprint: str, recovery: Recovery, in_loop: bool
) -> bool:
    """Whether to take the recorded outcome instead of running the node."""
    if record.was_in_flight or record.note.will_retry or record.note.fingerprint != fingerprint:
        return False
    if isinstance(record.outcome, Completed):
        # An iteration that has finished is never paid for again.
        return in_loop or not node.always_run or record.invocation >= recovery.resumed_in
    if isinstance(record.outcome, Stopped):
        return record.invocation >= recovery.retried_in
    # A gate's answer gives a script another try, but only a resume pays for a model again.
    return record.invocation >= (recovery.refreshed_in if node.is_script else recovery.resumed_in)


def needs_a_person(record: Recorded, recovery: Recovery) -> bool:
    may_have_had_effects = record.was_in_flight and not record.not_sent
    unseen = record.invocation >= recovery.resumed_in
    return may_have_had_effects and record.note.ask_first and unseen


def was_superseded(record: Recorded | None) -> bool:
    outcome = record.outcome if record else None
    return isinstance(outcome, Stopped) and outcome.reason is StopReason.SUPERSEDED


def round_to_go_on(record: Recorded | None, node: Node, now: AttemptNote) -> AttemptNote | None:
    """The note of the round that a Control node goes on with, or None if it begins a new one."""
    assert isinstance(node.action, Control)
    record = record and record.last_sent
    if record is None or (isinstance(record.outcome, Completed) and node.always_run):
        return None
    note = record.note
    only_edited = note.above == now.above and node.action.survives_edits
    return note if note.round and (note.fingerprint == now.fingerprint or only_edited) else None
