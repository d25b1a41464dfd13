"""Sub-runs. A child's id follows from what was asked, so a parent that goes on finds it again."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from itertools import count

import msgspec
from msgspec.structs import replace

from executor_service.engine.budgets import BudgetKeeper
from executor_service.engine.invocation import Invocation
from executor_service.engine.loading import WorkflowCache
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.restoring import lost_output_pause
from executor_service.engine.run_store import RunStore
from executor_service.engine.stopping import Stoppable, StopScope
from executor_service.engine.turns import DirectoryTurn
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import ChildEnded, ChildRequest, Workflow
from executor_service.graph.outcomes import NOT_STARTED, Completed, Paused, PauseKind
from executor_service.graph.text import sendable
from executor_service.lifecycle.happenings import Entered
from executor_service.lifecycle.run import Request, ResumeState, Run, Status
from executor_service.providers import check_available
from executor_service.store import runs
from executor_service.workspaces.model import WorkspaceKind
from executor_service.workspaces.preparing import sub_run_request
from service_kit.errors import FailedPrecondition

MAX_DEPTH = 5


@dataclass(frozen=True, slots=True)
class Limits:
    """What holds an invocation's nodes back. A sub-run's are tied to its parent's."""

    budgets: BudgetKeeper
    turn: DirectoryTurn


# Gives the run as it ended, or None if this executor let go of it first, and its result.
Drive = Callable[[Invocation, Limits], Awaitable[tuple[Run | None, Completed]]]


class SubRuns:
    """Those of one invocation."""

    def __init__(
        self,
        parent: Invocation,
        limits: Limits,
        store: RunStore,
        workflows: WorkflowCache,
        drive: Drive,
    ) -> None:
        self._parent = parent
        self._limits = limits
        self._store = store
        self._workflows = workflows
        self._drive = drive

    async def load(self, name: str) -> Workflow:
        run = self._parent.run
        request = replace(run.request, source_workflow=name, node_models={})
        load = partial(self._workflows.load, run.files_digest, request)
        return (await self._store.patiently(load)).workflow

    async def run(
        self, events: NodeEvents, scope: StopScope, round_: str, asked: ChildRequest
    ) -> ChildEnded | Paused:
        parent, workflow = self._parent, await self.load(asked.workflow)
        _check(parent, workflow, asked)
        entered: Run | ChildEnded | Paused = NOT_STARTED
        with parent.slot.waiting_for_others():
            with Stoppable(parent.ownership):
                # The round must be on disk before a child is named after it.
                await parent.journal.commit()
                if not scope.stopped:
                    identity = (parent.run.id, events.node_id, events.iteration, round_, asked)
                    new = _new_child(parent, events.node_id, workflow, asked)
                    entered = await self._enter(new, identity, round_ == str(parent.number))
            if not isinstance(entered, Run):
                return entered
            child = parent.of_sub_run(entered, scope)
            budgets = self._limits.budgets.of_sub_run(child)
            limits = Limits(budgets, DirectoryTurn(self._limits.turn))
            ended, result = await self._drive(child, limits)
        if ended is None or ended.status is Status.PENDING or scope.stopped:
            return NOT_STARTED
        ending = ended.ending
        if ended.status is Status.PAUSED:
            reason = f"in sub-run {ended.id[:8]}, {ending.error}"
            kind = ending.pause or PauseKind.INTERRUPTED
            return Paused(reason, kind, ending.gate, ended.wake_at, ending.events)
        if ended.status is Status.FAILED and (refusal := budgets.refusal_from_above):
            # It is not the child's failure, so no join may pass over it.
            self._limits.budgets.refusal_from_above = refusal
            raise FailedPrecondition(refusal)
        return ChildEnded(ended.id, ended.status, ending.error, result)

    async def _enter(
        self, new: Run, identity: object, is_new_round: bool
    ) -> Run | ChildEnded | Paused:
        """The child once claimed, or else how it ended before or why it cannot begin."""
        store, top = self._store, self._parent.top.run.resume_state
        generation = 0
        if not is_new_round:
            # One that was cancelled, or whose result was lost, has a successor.
            while await store.read(runs.get, _child_id(identity, generation + 1)):
                generation += 1
        for child_id in (_child_id(identity, number) for number in count(generation)):
            new = replace(new, id=child_id)
            while not (child := None if is_new_round else await store.read(runs.get, child_id)):
                if not self._parent.may_start_nodes:
                    return NOT_STARTED
                invocation = 1 if is_new_round else await store.next_invocation(new)
                if created := await store.create_sub_run(new, invocation):
                    return created
                is_new_round = False
            if entered := await self._go_on(child, Entered(new.request, new.files_digest, top)):
                return entered
        raise AssertionError

    async def _go_on(self, child: Run, entered: Entered) -> Run | ChildEnded | Paused | None:
        """None if a new child has to take this one's place."""
        resumed_since = entered.top.resumes > child.resume_state.resumes
        if child.status is Status.COMPLETED and child.request.digest == entered.request.digest:
            if result := await self._store.result_of(child):
                return ChildEnded(child.id, child.status, "", result)
            return None if entered.top.forced else lost_output_pause(child, f"sub-run {child.id}")
        if child.status in (Status.FAILED, Status.CANCELLED) and not resumed_since:
            return ChildEnded(child.id, child.status, child.ending.error, Completed(""))
        if child.status is Status.CANCELLED:
            return None
        claimed = await self._store.claim_sub_run(child, entered)
        return claimed or await self._go_on(await self._store.read(runs.find, child.id), entered)


def _child_id(identity: object, generation: int) -> str:
    name = msgspec.json.encode((identity, generation), order="sorted")
    return blake2b(name, digest_size=16).hexdigest()


def _check(parent: Invocation, workflow: Workflow, asked: ChildRequest) -> None:
    path = [above.run.workflow for above in reversed(parent.lineage)]
    shown = " -> ".join([*path, workflow.name])
    if workflow.name in path:
        raise FailedPrecondition(f"workflow {workflow.name} would run itself: {shown}")
    if len(path) >= MAX_DEPTH:
        raise FailedPrecondition(f"runs nest more than {MAX_DEPTH} deep: {shown}")
    if asked.own_worktree and not parent.workspace.checkout:
        raise FailedPrecondition("`isolation: worktree` needs a run in a git repository")
    workflow.bind_inputs(asked.inputs)
    for provider in workflow.providers:
        check_available(provider)


def _new_child(parent: Invocation, node_id: str, workflow: Workflow, asked: ChildRequest) -> Run:
    """The child as it would be created, but for its id."""
    above, shared, now = parent.run, parent.workspace, time.time()
    in_parents = replace(shared, kind=WorkspaceKind.PARENTS, had_artifacts=False)
    definitions = [node.digest for node in workflow.graph.nodes.values()]
    request = Request(
        asked.workflow,
        sendable(asked.message),
        dict(asked.inputs),
        above.request.labels,
        above.request.provider,
        above.request.node_models.get(node_id, above.request.model),
        above.request.max_parallel,
        sub_run_request(shared, own_worktree=asked.own_worktree),
        budget=workflow.budget,
        parent_node=node_id,
        digest=short_hash(*definitions, *workflow.result_nodes),
        first_release=above.request.first_release,
    )
    return Run(
        id="",
        root_id=above.root_id,
        parent_id=above.id,
        workflow=workflow.name,
        files_digest=above.files_digest,
        owner=above.owner,
        project=above.project,
        team=above.team,
        request=request,
        workspace=None if asked.own_worktree else in_parents,
        resume_state=ResumeState(resumes=parent.top.run.resume_state.resumes),
        created_at=now,
        updated_at=now,
    )
