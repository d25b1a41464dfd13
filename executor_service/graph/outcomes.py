"""How a node can end. A node kind returns one of these, and the engine records it."""

from enum import StrEnum
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from executor_service.graph.failures import FailureKind


class StopReason(StrEnum):
    SUPERSEDED = "superseded"
    TIMEOUT = "timeout"
    IDLE_TIMEOUT = "idle_timeout"
    BUDGET = "budget"
    SHUTDOWN = "shutdown"
    CANCELLED = "cancelled"
    LEASE_LOST = "lease_lost"


class Completed(Struct, frozen=True, dict=True):
    output: str
    # The output is JSON that was checked against a schema.
    structured: bool = False
    session_id: str = ""

    @cached_property
    def memo(self) -> dict[str, object]:
        """What expressions have parsed out of the output, kept for as long as the output is."""
        return {}


class Failed(Struct, frozen=True):
    error: str
    kind: FailureKind = FailureKind.OTHER
    # When the provider says that another try makes sense, in seconds since 1970.
    retry_at: float | None = None
    # A loop used up its iterations, so resuming starts a fresh round.
    exhausted: bool = False


class Skipped(Struct, frozen=True):
    reason: str


class Stopped(Struct, frozen=True):
    """The engine stopped the node. Joins treat a superseded node as skipped, others as failed."""

    reason: StopReason
    detail: str


class Gate(Struct, frozen=True):
    run_id: str
    node_id: str
    iteration: str
    message: str
    decisions: tuple[str, ...]
    # Names the question. It covers what is shown, and what the gate's node was made from.
    id: str = ""
    # The output that it asks about.
    reply: str = ""
    # An answer may be several decisions, with commas between them.
    several: bool = False
    deadline: float | None = None

    def asks_the_same_as(self, now: "Gate") -> bool:
        # Gates of format 1 showed no reply.
        return now == replace(self, id=now.id, reply=self.reply or now.reply, deadline=now.deadline)


class PauseKind(StrEnum):
    """The most urgent first."""

    GATE = "gate"
    # Work may have had effects, or results are lost. Only a person can say to go on.
    UNCERTAIN = "uncertain"
    # A provider's limit is used up, or it is overloaded.
    QUOTA = "quota"
    WAIT = "wait"
    INTERRUPTED = "interrupted"


class Paused(Struct, frozen=True):
    """The node has not ended. It runs again, from the top, when the run goes on."""

    reason: str
    kind: PauseKind
    gate: Gate | None = None
    # When to go on unasked, in seconds since 1970.
    until: float | None = None
    # Those that would let it go on before then.
    events: tuple[str, ...] = ()


NOT_STARTED = Paused("it was not started", PauseKind.INTERRUPTED)


class Cancelled(Struct, frozen=True):
    """The node cancels its run."""

    reason: str


Ended = Completed | Failed | Skipped | Stopped
Outcome = Ended | Paused | Cancelled


def counts_as_skipped(outcome: Ended) -> bool:
    if isinstance(outcome, Stopped):
        return outcome.reason is StopReason.SUPERSEDED
    return isinstance(outcome, Skipped)


def failure_of(outcome: Ended) -> str | None:
    """The error, if joins and the run's status treat this outcome as a failure."""
    if isinstance(outcome, Failed):
        return outcome.error
    if isinstance(outcome, Stopped) and not counts_as_skipped(outcome):
        return outcome.detail
    return None
