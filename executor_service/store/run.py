"""A run as the executor stores it, and its legal changes of status."""

from enum import StrEnum
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from executor_service.graph.model import Budget
from executor_service.graph.outcomes import Gate
from executor_service.graph.recovery import Recovery
from executor_service.workspaces.model import Workspace, WorkspaceRequest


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


class Answer(Struct, frozen=True):
    gate: Gate
    decision: str
    comment: str


class Course(Struct, frozen=True, omit_defaults=True):
    """How the current invocation, or the next one of a pending run, goes on."""

    cause: Cause = Cause.START
    recovery: Recovery = Recovery()
    # How often a person has resumed the top-level run. A sub-run catches up when it is entered.
    resumes: int = 0
    # Lost events that a person has accepted with `force`.
    accepted_missing: int = 0
    answer: Answer | None = None


class Ending(Struct, frozen=True, omit_defaults=True):
    error: str = ""
    gate: Gate | None = None
    outcome: str = ""
    result_node: str = ""
    result_structured: bool = False


class Run(Struct, frozen=True, kw_only=True):
    id: str
    root_id: str
    parent_id: str | None = None
    idempotency_key: str | None = None
    workflow: str
    files_digest: str
    status: Status = Status.PENDING
    invocation: int = 0
    holder: str | None = None
    cancel_requested: bool = False
    request: Request
    place: Workspace | None = None
    course: Course = Course()
    ending: Ending = Ending()
    # Accounting's totals when the run last ended or paused: a serialised RunMetadata.
    totals: bytes | None = None
    created_at: float
    updated_at: float


def claimed(run: Run, holder: str, now: float) -> Run:
    """The run in its next invocation, whose number fences out every former holder."""
    return replace(
        run,
        status=Status.RUNNING,
        invocation=run.invocation + 1,
        holder=holder,
        ending=Ending(),
        updated_at=now,
    )


def queued(run: Run, now: float) -> Run:
    """`now` is its place in the queue."""
    return replace(run, status=Status.PENDING, holder=None, ending=Ending(), updated_at=now)


def ended(run: Run, status: Status, ending: Ending, totals: bytes, now: float) -> Run:
    course = replace(run.course, answer=None)
    return replace(
        run, status=status, holder=None, course=course, ending=ending, totals=totals, updated_at=now
    )


def resumed(run: Run, resumes: int) -> Run:
    """A person asks for what did not complete to be tried again."""
    coming = run.invocation + 1
    retried_in = coming if run.status is Status.FAILED else run.course.recovery.retried_in
    recovery = Recovery(resumed_in=coming, retried_in=retried_in, refreshed_in=coming)
    course = replace(run.course, cause=Cause.RESUME, recovery=recovery, resumes=resumes)
    return replace(run, course=course, cancel_requested=False)


def answered(run: Run, answer: Answer | None) -> Run:
    before = run.course.recovery
    recovery = Recovery(before.resumed_in, before.retried_in, refreshed_in=run.invocation + 1)
    course = replace(run.course, cause=Cause.DECISION, recovery=recovery, answer=answer)
    return replace(run, course=course)


def taken_over(run: Run) -> Run:
    return replace(run, course=replace(run.course, cause=Cause.TAKEOVER))


def cancelling(run: Run) -> Run:
    return replace(run, cancel_requested=True, course=replace(run.course, cause=Cause.CANCEL))
