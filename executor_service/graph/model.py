"""A loaded workflow, as the engine sees it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from executor_service.graph.contexts import Attempt, Director, Step
    from executor_service.graph.outcomes import Completed, Failed, Outcome


class TriggerRule(StrEnum):
    ALL_SUCCESS = "all_success"
    ONE_SUCCESS = "one_success"
    ALL_DONE = "all_done"
    NONE_FAILED_MIN_ONE_SUCCESS = "none_failed_min_one_success"


@dataclass(frozen=True, slots=True)
class Retry:
    extra_attempts: int = 0
    delay_ms: int = 3000
    on_all_errors: bool = False


@dataclass(frozen=True, slots=True)
class Work:
    """A node that does something itself, and so may spend tokens.

    The engine records, retries and times each attempt. It stops one by cancelling `run` and then
    ending the attempt's processes. A RuntallyError from `run` fails the attempt with its message.
    """

    run: Callable[[Step, Attempt], Awaitable[Completed | Failed]]
    retry: Retry = Retry()
    timeout_ms: float | None = None
    idle_timeout_ms: float | None = None
    # Set on a model call.
    provider: str = ""
    model: str = ""
    # Reserved against the run's budgets, and the call is stopped when it has cost this much.
    max_cost_usd: Decimal | None = None


@dataclass(frozen=True, slots=True)
class Control:
    """A node that only directs others: a loop, a sub-run, a gate.

    It keeps no state. After a pause or a crash `run` starts from the top, and the bodies and
    sub-runs that had finished answer at once with what they gave before.
    """

    run: Callable[[Step, Director], Awaitable[Outcome]]


# A RuntallyError from a condition fails the node.
Condition = Callable[["Step"], bool]


@dataclass(frozen=True, slots=True)
class Supersede:
    check: str
    # Asked once `check` has ended. Without it, the check's failure supersedes.
    when: Condition | None = None


@dataclass(frozen=True, slots=True)
class Node:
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
    rerun_uncertain: bool = False
    output_type: str = ""


@dataclass(frozen=True, slots=True)
class Graph:
    # By id, in file order.
    nodes: Mapping[str, Node]


@dataclass(frozen=True, slots=True)
class Budget:
    max_cost_usd: Decimal | None = None
    max_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class ProjectSettings:
    """What the project's config says about any run."""

    base_branch: str = ""
    copy_files: tuple[str, ...] = ()
    docs_dir: str = "docs/"
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Workflow:
    name: str
    graph: Graph
    # Checks the given inputs against the declared ones and adds defaults; raises InvalidArgument.
    bind_inputs: Callable[[Mapping[str, object]], dict[str, object]]
    settings: ProjectSettings = field(default_factory=ProjectSettings)
    description: str = ""
    # The `returns` node, else the sinks in file order.
    result_nodes: tuple[str, ...] = ()
    outcome_field: str = ""
    budget: Budget = Budget()
    max_parallel: int = 16
    # None leaves the choice to whoever starts the run.
    worktree: bool | None = None
    mutates_checkout: bool = True
    evidence_required: bool = False
    # The providers that its nodes call, those in bodies included.
    providers: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()
