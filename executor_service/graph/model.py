"""A loaded workflow as the engine sees it, and what the engine offers to its nodes.

The two refer to each other: a graph holds nodes, and a node may ask the engine to run a graph.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Protocol

from msgspec import Struct, field

from executor_service.graph.outcomes import (
    Cancelled,
    Completed,
    Ended,
    Failed,
    Outcome,
    Paused,
    Stopped,
)
from executor_service.graph.targets import Target
from runtally_api.accounting.v1.events_pb2 import Usage


class TriggerRule(StrEnum):
    ALL_SUCCESS = "all_success"
    ONE_SUCCESS = "one_success"
    ALL_DONE = "all_done"
    NONE_FAILED_MIN_ONE_SUCCESS = "none_failed_min_one_success"


class Retry(Struct, frozen=True):
    extra_attempts: int = 0
    delay_ms: int = 3000
    on_all_errors: bool = False
    # Once these tries are used up, the run pauses for a provider that is busy, and tries on.
    waits_out_outages: bool = False


class Work(Struct, frozen=True):
    """A node that does something itself, and so may spend tokens.

    The engine records, retries and times each attempt. It stops one by cancelling `run` and then
    ending the attempt's processes. A RuntallyError from `run` fails the attempt with its message.
    """

    run: Callable[[Step, Attempt], Awaitable[Completed | Failed | Stopped]]
    retry: Retry = Retry()
    timeout_ms: float | None = None
    idle_timeout_ms: float | None = None
    # Set on a model call.
    provider: str = ""
    model: str = ""
    # Reserved against the run's budgets, and the call is stopped when it has cost this much.
    max_cost_usd: Decimal | None = None
    # Set on a call that can be continued. It gives what the call asks, to tell if that changed.
    asks: Callable[[Step], str] | None = None
    # To the nodes after it, running out of time counts as being skipped.
    skips_on_timeout: bool = False
    # It checks that the checkout stays as it is, so it runs only beside others that do.
    guards_checkout: bool = False


class Control(Struct, frozen=True):
    """A node that only directs others: a loop, a sub-run, a gate.

    It keeps no state. After a pause or a crash `run` starts from the top, and the bodies and
    sub-runs that had finished answer at once with what they gave before.
    """

    run: Callable[[Step, Director], Awaitable[Outcome]]
    # An edit to it leaves its sub-runs standing, and they run again only what the edit changed.
    survives_edits: bool = False


# A RuntallyError from a condition fails the node.
Condition = Callable[["Step"], bool]


class Supersede(Struct, frozen=True):
    check: str
    # Asked once `check` has ended. Without it, the check's failure supersedes.
    when: Condition | None = None


class Node(Struct, frozen=True):
    id: str
    kind: str
    action: Work | Control
    # Changes when the node's definition does, its command or script file and model included.
    digest: str
    # The id in events and reports, such as "group.node" in a group's body.
    ledger_id: str
    depends_on: tuple[str, ...] = ()
    # Nodes of earlier layers of the same graph whose outputs it, or its body, reads.
    reads: tuple[str, ...] = ()
    # The length of the longest chain of dependencies above it.
    layer: int = 0
    trigger_rule: TriggerRule = TriggerRule.ALL_SUCCESS
    when: Condition | None = None
    always_run: bool = False
    superseded_by: tuple[Supersede, ...] = ()
    # Nothing in a later layer starts until it has ended: `cancel` and `approval`.
    barrier: bool = False
    # Its output is a person's answer about the nodes that it needs.
    is_gate: bool = False
    rerun_uncertain: bool = False
    output_type: str = ""

    @property
    def is_script(self) -> bool:
        """It does work of its own, and calls no model."""
        return isinstance(self.action, Work) and not self.action.provider


class Graph(Struct, frozen=True):
    # By id, in file order.
    nodes: Mapping[str, Node]


class Budget(Struct, frozen=True):
    max_cost_usd: Decimal | None = None
    max_tokens: int | None = None


class ProjectSettings(Struct, frozen=True):
    """What the project's config says about any run."""

    base_branch: str = ""
    copy_files: tuple[str, ...] = ()
    init_submodules: bool = True
    docs_dir: str = "docs/"
    notify: tuple[Target, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)


class DeclaredInput(Struct, frozen=True):
    """An input of a workflow, as a form shows it."""

    name: str
    required: bool
    default: str
    description: str


class Container(Struct, frozen=True):
    """What a workflow asks of its pod. The operator's template gives the rest."""

    image: str = ""
    # Kubernetes quantities, by resource.
    requests: Mapping[str, str] = field(default_factory=dict)
    limits: Mapping[str, str] = field(default_factory=dict)


class Workflow(Struct, frozen=True):
    name: str
    graph: Graph
    # Checks the given inputs against the declared ones and adds defaults; raises InvalidArgument.
    bind_inputs: Callable[[Mapping[str, object]], dict[str, object]]
    inputs: tuple[DeclaredInput, ...] = ()
    settings: ProjectSettings = field(default_factory=ProjectSettings)
    description: str = ""
    # The `returns` node, else the sinks in file order.
    result_nodes: tuple[str, ...] = ()
    outcome_field: str = ""
    budget: Budget = Budget()
    max_work_units: int | None = None
    max_parallel: int = 16
    # None leaves the choice to whoever starts the run.
    worktree: bool | None = None
    mutates_checkout: bool = True
    evidence_required: bool = False
    # The providers that its nodes call, those in bodies included.
    providers: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()
    container: Container = Container()
    # Every Work node, those in bodies included, by ledger id.
    work_nodes: Mapping[str, Node] = field(default_factory=dict)


class RunContext(Protocol):
    """The run that a node belongs to. Each directory is created when it is first asked for."""

    @property
    def run_id(self) -> str: ...
    @property
    def workflow_name(self) -> str: ...
    @property
    def message(self) -> str: ...
    @property
    def inputs(self) -> Mapping[str, object]: ...
    @property
    def settings(self) -> ProjectSettings: ...
    @property
    def base_branch(self) -> str:
        """Empty if unknown."""

    @property
    def directory(self) -> Path: ...
    @property
    def import_directory(self) -> Path | None:
        """Where `call` nodes find the project's modules. None on a server."""

    @property
    def artifacts_dir(self) -> Path: ...
    @property
    def state_dir(self) -> Path: ...
    @property
    def log_dir(self) -> Path: ...
    @property
    def files_dir(self) -> Path:
        """Holds the run's copy of the workflow's files, under their paths in the bundle."""

    @property
    def shared_sessions_dir(self) -> Path | None:
        """Where agents' sessions are copied to, if another executor may take the run over."""

    @property
    def moved_folders(self) -> Mapping[str, str]:
        """In a fork: the original run's folders, and this run's in their place."""

    @property
    def may_lose_context(self) -> bool:
        """A person has resumed with `fresh`, so a node whose session is gone starts without it."""

    @property
    def at_end(self) -> AsyncExitStack:
        """Closed, where the nodes ran, when the invocation ends."""

    async def load_session(self, key: str) -> str:
        """The session kept under `key` by an earlier run of this workflow in this project."""

    async def keep_session(self, key: str, session_id: str) -> None: ...


class Step(Struct, frozen=True):
    """What one node can read."""

    run: RunContext
    # The nodes that have ended, by id: those of its own graph, then of the enclosing ones.
    outcomes: Mapping[str, Ended]
    # Whatever the enclosing control nodes passed to `run_body`; the innermost wins.
    variables: Mapping[str, object]


class Continuation(Struct, frozen=True):
    """The session in which an earlier attempt left its work unfinished."""

    session_id: str
    # What ended that attempt, and whether it was an error rather than a stop.
    cause: str
    failed: bool = False


class Attempt(Protocol):
    """One try of a Work node. Its methods never block, and are safe to call from any thread."""

    @property
    def process_mark(self) -> Mapping[str, str]:
        """Put it in the environment of every process, so that a stop or a crash can end them."""

    @property
    def usage_file(self) -> Path:
        """$RUNTALLY_USAGE_FILE. Once asked for, it is read while the attempt runs."""

    @property
    def scratch_dir(self) -> Path:
        """For an agent's driver to create and remove. After a crash the engine removes it."""

    @property
    def stopped(self) -> bool: ...

    @property
    def continues(self) -> Continuation | None:
        """If that session is gone, fail with SESSION_LOST, and a fresh attempt follows at once."""

    @property
    def is_winding_down(self) -> bool:
        """The executor is shutting down. An agent should return Stopped before its next request."""

    def mark_between_responses(self) -> None:
        """Say that a stop found no response in flight, so that what was reported is all."""

    def mark_sent(self) -> None:
        """Say that tokens may be spent from here on. Until then the attempt is `not_sent`.

        Raises if it was stopped, or if another executor may have its run after a freeze. So let
        nothing wait between this and the spending.
        """

    def report(self, usage: Usage) -> None:
        """Give a response's running figure, which replaces earlier ones with its `response_id`.

        Without an id it is a response of its own. New tokens restart the idle timer.
        """

    def mark_short(self) -> None:
        """Say that something may have been spent and not reported, such as a cut response."""

    def set_session(self, session_id: str) -> None: ...

    def progress(self, activity: str = "") -> None:
        """Restart the idle timer and, if given, say in one line what the agent is doing."""

    def log(self, text: str) -> None:
        """Add to the transcript."""


class Question(Struct, frozen=True):
    message: str
    decisions: tuple[str, ...]
    several: bool = False
    # The output that it asks about. By default, that of the nodes that its node depends on.
    reply: str | None = None
    timeout_ms: float | None = None


class Signal(Struct, frozen=True):
    # JSON, or empty.
    payload: str
    at: float


class Decision(Struct, frozen=True):
    decision: str
    comment: str


class ChildRequest(Struct, frozen=True):
    workflow: str
    message: str
    inputs: Mapping[str, object]
    # Its position in a fan-out.
    index: int = 0
    own_worktree: bool = False


class ChildEnded(Struct, frozen=True):
    run_id: str
    # "completed", "failed" or "cancelled".
    status: str
    error: str
    result: Completed


class Director(Protocol):
    """What a Control node can ask for. It returns a Paused or Cancelled that it is given."""

    async def run_body(
        self, body: Graph, iteration: int, variables: Mapping[str, object]
    ) -> Mapping[str, Ended] | Paused | Cancelled:
        """Run a graph, restoring the nodes that finished this iteration before.

        One iteration may run several bodies, if their nodes differ in `ledger_id`.
        """

    @property
    def began_at(self) -> float:
        """When the node began, whatever pauses there have been since."""

    @property
    def inputs_text(self) -> str:
        """The outputs of the nodes that it depends on."""

    async def wait(self, until: float, event: str = "") -> Paused | Signal | None:
        """Paused until that time, or until the event is signalled. None once the time has come."""

    def ask(self, question: Question) -> Decision | Paused | Failed:
        """Open a gate, or take the answer to it. It fails once its time is up.

        An answer is given once. To keep it across later pauses, ask from a body's node that
        completes with the answer as its output.
        """

    async def load_child(self, workflow: str) -> Workflow:
        """Raises a RuntallyError if there is no such workflow or it does not load."""

    async def run_child(self, request: ChildRequest) -> ChildEnded | Paused:
        """Start a sub-run, or resume or reuse the one that this request started before."""
