"""What a sub-run is made of, and when its parent goes on with it.

A child's id follows from what was asked, so a parent that goes on finds it again. One that was
cancelled, or whose result was lost, is replaced by the next generation.
"""

from collections.abc import Sequence
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import ChildRequest, Workflow
from executor_service.graph.text import sendable
from executor_service.lifecycle.happenings import Entered
from executor_service.lifecycle.run import Request, ResumeState, Run, Status
from executor_service.workspaces.model import WorkspaceKind
from executor_service.workspaces.preparing import sub_run_request
from service_kit.errors import FailedPrecondition
from service_kit.run_ids import is_executors, with_checksum

MAX_DEPTH = 5


def check_request(lineage: Sequence[Run], workflow: Workflow, asked: ChildRequest) -> None:
    """`lineage` has the parent first, and the top-level run last."""
    path, shared = [above.workflow for above in reversed(lineage)], lineage[0].workspace
    shown = " -> ".join([*path, workflow.name])
    if workflow.name in path:
        raise FailedPrecondition(f"workflow {workflow.name} would run itself: {shown}")
    if len(path) >= MAX_DEPTH:
        raise FailedPrecondition(f"runs nest more than {MAX_DEPTH} deep: {shown}")
    if asked.own_worktree and not (shared and shared.checkout):
        raise FailedPrecondition("`isolation: worktree` needs a run in a git repository")
    workflow.bind_inputs(asked.inputs)


def new_child(
    above: Run, top: Run, node_id: str, workflow: Workflow, asked: ChildRequest, now: float
) -> Run:
    """The child as it would be created, but for its id."""
    shared = above.workspace
    assert shared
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
        pod_folder=above.request.pod_folder,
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
        resume_state=ResumeState(resumes=top.resume_state.resumes),
        created_at=now,
        updated_at=now,
    )


def generation(new: Run, identity: object, number: int) -> Run:
    """The new child with its id. `identity` is all that tells it from other children."""
    name = msgspec.json.encode((identity, number), order="sorted")
    digest = blake2b(name, digest_size=16).hexdigest()
    # The children of a run from the first release keep the ids that they had.
    return replace(new, id=with_checksum(digest) if is_executors(new.root_id) else digest)


def ending_stands(child: Run, entered: Entered) -> bool:
    """A result stands until the child's workflow is edited, and its own failure until a resume."""
    if child.status is Status.COMPLETED:
        return child.request.digest == entered.request.digest
    if child.ending.stopped_with_parent:
        return False
    was_resumed = entered.top.resumes > child.resume_state.resumes
    return child.status in (Status.FAILED, Status.CANCELLED) and not was_resumed
