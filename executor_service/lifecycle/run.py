"""A run as the executor stores it."""

from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from executor_service.graph.model import Budget
from executor_service.graph.outcomes import Gate, PauseKind
from executor_service.graph.recovery import Recovery
from executor_service.workspaces.model import Workspace, WorkspaceRequest
from runtally_api import SHORT_ID_LENGTH


class Status(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNDER_WAY = (Status.PENDING, Status.RUNNING)
FINAL = (Status.COMPLETED, Status.CANCELLED)


class Cause(StrEnum):
    """Why an invocation runs."""

    START = "start"
    RESUME = "resume"
    DECISION = "decision"
    TAKEOVER = "takeover"
    CANCEL = "cancel"
    WAKE = "wake"


class Fork(Struct, frozen=True):
    """Where a run was forked from."""

    run_id: str
    node: str
    # The nodes whose results it takes, each with the invocation of the original that gave it.
    taken: dict[str, int]
    # The original's folders, and the fork's in their place.
    moved: dict[str, str]


class Request(Struct, frozen=True, omit_defaults=True):
    """What the run was asked to do."""

    source_workflow: str
    message: str = ""
    inputs: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    provider: str = ""
    model: str = ""
    max_parallel: int = 0
    workspace: WorkspaceRequest = WorkspaceRequest()
    # The limits given on the command line, and those in force once the workflow's are added.
    budget_override: Budget = Budget()
    budget: Budget = Budget()
    parent_node: str = ""
    # Of the whole request, to tell a retry from another use of its idempotency key. In a sub-run,
    # of its workflow's nodes, to tell whether a reload has changed them.
    digest: str = ""
    # It is of format 1, so its files are loaded by the rules that it was started under.
    first_release: bool = True
    # By node id: the model that replaces `model`, and how often a person has had it done again.
    node_models: dict[str, str] = field(default_factory=dict)
    redone: dict[str, int] = field(default_factory=dict)
    fork: Fork | None = None
    # Set if its nodes run in a pod: the folder that the pod sees, which sub-runs and forks share.
    pod_folder: str = ""


class Answer(Struct, frozen=True):
    """An answer on its way to the gate that asked."""

    gate: Gate
    decision: str
    comment: str


class PastAnswer(Struct, frozen=True):
    gate_id: str
    node_id: str
    decision: str
    comment: str
    by: str
    at: float


class ResumeState(Struct, frozen=True, omit_defaults=True):
    """How the current invocation, or the next one of a pending run, goes on."""

    cause: Cause = Cause.START
    recovery: Recovery = Recovery()
    # How often a person has resumed the top-level run. A sub-run catches up when it is entered.
    resumes: int = 0
    # The number of the latest of those resumes that asked for fresh calls.
    fresh_resume: int = 0
    # A person has accepted, with `force`, that results are lost, and that this many events are.
    forced: bool = False
    accepted_missing: int = 0
    # A node whose model reported no usage under a budget. No call is made until a person resumes.
    unmeasured_node: str = ""
    answer: Answer | None = None
    # How many different questions the run has asked, and the latest of them.
    questions: int = 0
    last_gate_id: str = ""


class Ending(Struct, frozen=True, omit_defaults=True):
    """Why the run ended or paused, and what it gave."""

    error: str = ""
    pause: PauseKind | None = None
    gate: Gate | None = None
    # Those that its `wait` nodes listen for.
    events: tuple[str, ...] = ()
    outcome: str = ""
    result_node: str = ""
    result_structured: bool = False
    # Of a sub-run whose failure is not its own: it was stopped with its parent's node, or a budget
    # that covers more than it refused one of its calls for this reason.
    stopped_with_parent: bool = False
    refusal_from_above: str = ""


class Run(Struct, frozen=True, kw_only=True):
    id: str
    root_id: str
    parent_id: str | None = None
    idempotency_key: str | None = None
    workflow: str
    files_digest: str
    # Who started it and from where, and a hash that tells that caller from others.
    owner: str = ""
    project: str = ""
    caller_key: str = ""
    # That of the token which started it, or of its parent or original. It never changes.
    team: str = ""
    status: Status = Status.PENDING
    # Its number fences out every former holder.
    invocation: int = 0
    holder: str | None = None
    cancel_requested: bool = False
    request: Request
    workspace: Workspace | None = None
    resume_state: ResumeState = ResumeState()
    ending: Ending = Ending()
    answers: tuple[PastAnswer, ...] = ()
    # Accounting's totals when the run last ended or paused: a serialised RunMetadata.
    totals: bytes | None = None
    created_at: float
    # When its status last changed.
    updated_at: float
    # Its place in the queue: the earliest goes first.
    queued_at: float = 0.0
    # When a paused run goes on by itself.
    wake_at: float | None = None
    # When an event that it waits for was signalled, if that was after its latest claim.
    signalled_at: float | None = None

    def command(self, name: str, *arguments: str) -> str:
        """A command about its top-level run, to suggest in a message."""
        return f"`{' '.join(['runtally', name, self.root_id[:SHORT_ID_LENGTH], *arguments])}`"
