"""What can happen to a run, and what the executor may have to do about it."""

from enum import Enum, auto

from msgspec import Struct

from executor_service.graph.joins import Verdict
from executor_service.graph.outcomes import Cancelled, Paused, Stopped
from executor_service.lifecycle.run import Request, ResumeState


class Resumed(Struct, frozen=True):
    """A person asks for what did not complete to be tried again."""

    request: Request
    files_digest: str
    # With `force`: how many events accounting lacks.
    accepted_missing: int | None = None
    # It is marked as running, but its executor is gone.
    holder_is_gone: bool = False
    # Unfinished calls start again, instead of going on in their sessions.
    fresh: bool = False


class Answered(Struct, frozen=True):
    gate_id: str
    decision: str
    comment: str
    by: str
    # Whether an answer without a `gate_id` is taken for any question, or only for the first.
    trusts_order: bool


class Woken(Struct, frozen=True):
    """The time or event that the run waits for has come."""


class CancelAsked(Struct, frozen=True):
    abandon: bool = False


class HolderLost(Struct, frozen=True):
    """The executor that held the run has died, or has let its lease run out."""


class Entered(Struct, frozen=True):
    """A sub-run's parent has reached the node that started it, and goes on with it."""

    request: Request
    files_digest: str
    # That of the top-level run.
    top: ResumeState


class Claimed(Struct, frozen=True):
    holder: str
    # A number that no earlier invocation has had.
    invocation: int


class Finished(Struct, frozen=True):
    """No node of the invocation runs any more."""

    # How far the walk of its graph got.
    result: Verdict | Paused | Cancelled
    # Why its nodes were stopped, if they were.
    stop: Stopped | None = None
    # Why no node was allowed to start, if none was.
    hold: Paused | None = None
    # The executor is shutting down, and another can take the run.
    hand_over: bool = False
    # It is a sub-run, and its parent's node was stopped.
    stopped_with_parent: bool = False
    # Why a call was refused by a budget that covers more than this run.
    refusal_from_above: str = ""


Happening = Resumed | Answered | Woken | CancelAsked | HolderLost | Entered | Claimed | Finished


class Effect(Enum):
    """The first five come before the changed run is stored, in this order. The rest come after."""

    # Close the books of the sub-runs that a lost executor left running.
    CLOSE_SUB_RUNS = auto()
    CANCEL_SUB_RUNS = auto()
    # Write the event that ends the invocation.
    RECORD_END = auto()
    # Wait until accounting holds all events, and store its totals with the run.
    FETCH_TOTALS = auto()
    # Store a notice for the targets of `notify:`, which goes out once the run is stored too.
    NOTIFY = auto()
    # A pending run is claimed when there is room. This one starts no node, and need not wait.
    DISPATCH_AT_ONCE = auto()
    STOP_NODES = auto()
