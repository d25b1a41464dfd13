"""Sub-runs. A child's id follows from what was asked, so a parent that goes on finds it again."""

import time
from functools import partial
from hashlib import blake2b
from itertools import count

import msgspec
from msgspec.structs import replace

from executor_service.delivery.run_writer import Change
from executor_service.engine.driver import drive
from executor_service.engine.invocation import Invocation
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.stopping import Stoppable, StopScope
from executor_service.engine.work import NOT_STARTED
from executor_service.graph.contexts import ChildEnded, ChildRequest
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Workflow
from executor_service.graph.outcomes import Completed, Paused
from executor_service.graph.text import sendable
from executor_service.providers import check_available
from executor_service.store import run as transitions
from executor_service.store import runs
from executor_service.store.run import Cause, Course, Request, Run, Status
from executor_service.workspaces.model import WorkspaceKind, WorkspaceRequest
from service_kit.errors import FailedPrecondition, NotFound

MAX_DEPTH = 5


async def run_child(
    parent: Invocation, site: NodeEvents, scope: StopScope, round_: str, asked: ChildRequest
) -> ChildEnded | Paused:
    workflow = parent.load_child(asked.workflow)
    _check(parent, workflow, asked)
    parent.has_children = True
    entered: Run | ChildEnded | None = None
    with parent.seat.waiting_for_others():
        with Stoppable(parent.tenure):
            # The round must be on disk before a child is named after it.
            await parent.journal.commit()
            if not scope.stopped:
                identity = (parent.run.id, site.node_id, site.iteration, round_, asked)
                entered = await _enter(parent, _new_child(parent, site, workflow, asked), identity)
        if not isinstance(entered, Run):
            return entered or NOT_STARTED
        child = Invocation(
            parent.plant, entered, run_child, files=parent.files, parent=parent, node_scope=scope
        )
        if not (workflow.mutates_checkout or asked.own_worktree):
            # It takes no turn itself, so its children take theirs among its siblings.
            child.children_turn = parent.children_turn
        ended = await drive(child)
    if ended is None or scope.stopped:
        return NOT_STARTED
    if ended.status is Status.PAUSED:
        return Paused(f"in sub-run {ended.id[:8]}, {ended.ending.error}", ended.ending.gate)
    if ended.status is Status.FAILED and (refusal := child.budgets.refusal_from_above):
        # It is not the child's failure, so no join may pass over it.
        parent.budgets.refusal_from_above = refusal
        raise FailedPrecondition(refusal)
    return ChildEnded(ended.id, ended.status, ended.ending.error, child.result)


def _check(parent: Invocation, workflow: Workflow, asked: ChildRequest) -> None:
    path = [above.run.workflow for above in reversed(parent.lineage)]
    shown = " -> ".join([*path, workflow.name])
    if workflow.name in path:
        raise FailedPrecondition(f"workflow {workflow.name} would run itself: {shown}")
    if len(path) >= MAX_DEPTH:
        raise FailedPrecondition(f"runs nest more than {MAX_DEPTH} deep: {shown}")
    if asked.own_worktree and not parent.place.checkout:
        raise FailedPrecondition("`isolation: worktree` needs a run in a git repository")
    workflow.bind_inputs(asked.inputs)
    for provider in workflow.providers:
        check_available(provider)


def _new_child(
    parent: Invocation, site: NodeEvents, workflow: Workflow, asked: ChildRequest
) -> Run:
    """The child as it would be created, but for its id."""
    above, now = parent.run, time.time()
    base = parent.place.base_branch
    start = (base or "HEAD") if asked.own_worktree else ""
    workspace = WorkspaceRequest(parent.place.directory, git_ref=start, base_branch=base)
    definitions = [node.digest for node in workflow.graph.nodes.values()]
    request = Request(
        asked.workflow,
        sendable(asked.message),
        dict(asked.inputs),
        above.request.labels,
        above.request.provider,
        above.request.model,
        above.request.max_parallel,
        workspace,
        budget=workflow.budget,
        parent_node=site.node_id,
        digest=short_hash(*definitions, *workflow.result_nodes),
    )
    return Run(
        id="",
        root_id=above.root_id,
        parent_id=above.id,
        workflow=workflow.name,
        files_digest=above.files_digest,
        request=request,
        place=None if asked.own_worktree else replace(parent.place, kind=WorkspaceKind.PARENTS),
        course=Course(resumes=parent.lineage[-1].run.course.resumes),
        created_at=now,
        updated_at=now,
    )


async def _enter(parent: Invocation, new: Run, identity: object) -> Run | ChildEnded | None:
    """The child once claimed, or how it ended before; None if it may not begin now."""
    plant, top = parent.plant, parent.lineage[-1].run
    for generation in count():
        name = msgspec.json.encode((identity, generation), order="sorted")
        new = replace(new, id=blake2b(name, digest_size=16).hexdigest())
        claim = partial(transitions.claimed, holder=plant.holder, now=time.time())
        if not parent.holding and (created := await plant.write(Change(None, claim(new)))):
            return created
        while child := await plant.read(runs.get, new.id):
            resumed_since = top.course.resumes > child.course.resumes
            if child.status is Status.COMPLETED:
                result = await _result(parent, child)
                if result and child.request.digest == new.request.digest:
                    return ChildEnded(child.id, child.status, "", result)
                break
            if child.status is Status.CANCELLED and resumed_since:
                break
            if child.status in (Status.FAILED, Status.CANCELLED) and not resumed_since:
                return ChildEnded(child.id, child.status, child.ending.error, Completed(""))
            current = replace(child, request=new.request, files_digest=new.files_digest)
            if stored := await plant.write(Change(child, claim(_going_on(current, top)))):
                return stored
        else:
            break
    return None


def _going_on(child: Run, top: Run) -> Run:
    if top.course.resumes > child.course.resumes:
        return transitions.resumed(child, top.course.resumes)
    if top.course.cause is Cause.DECISION:
        return transitions.answered(child, None)
    return transitions.taken_over(child)


async def _result(parent: Invocation, child: Run) -> Completed | None:
    """None if accounting has lost it, which a person has accepted."""
    plant, ending = parent.plant, child.ending
    if not ending.result_node:
        return Completed("")
    try:
        read = partial(plant.ledger.output, child.id, ending.result_node)
        return Completed(
            await plant.accounting.retry_until_available(read), ending.result_structured
        )
    except NotFound:
        return None
