"""Between the contract's messages and the executor's values, with the limits on requests."""

from hashlib import sha256

from executor_service.engine.budgets import budget_from, limit_from
from executor_service.graph.model import Budget, Work, Workflow
from executor_service.store.files import Files
from executor_service.store.run import Request, Run, Status
from executor_service.workspaces.model import WorkspaceRequest
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.errors import InvalidArgument

MAX_LABELS = 32
MAX_LABEL_CHARACTERS = 200
MAX_PARALLEL = 1000

STATUS_TO_WIRE = {status: getattr(api, f"RUN_STATUS_{status.name}") for status in Status}
STATUS_FROM_WIRE = {number: status for status, number in STATUS_TO_WIRE.items()}


def files_from(source: api.WorkflowFiles) -> Files:
    if not source.files:
        raise InvalidArgument("`files` is empty; send the workflow's text under any path")
    return Files.of(source.files)


def request_from(message: api.StartRunRequest) -> Request:
    if len(message.labels) > MAX_LABELS:
        raise InvalidArgument(f"a run may have {MAX_LABELS} labels, not {len(message.labels)}")
    for key, value in message.labels.items():
        too_long = max(len(key), len(value)) > MAX_LABEL_CHARACTERS
        if not key or too_long or "\0" in key + value:
            raise InvalidArgument(
                f"label {key[:40]!r} needs a name, and name and value may each have "
                f"{MAX_LABEL_CHARACTERS} characters of text"
            )
    if message.max_parallel > MAX_PARALLEL:
        raise InvalidArgument(
            f"max_parallel is {message.max_parallel}; the limit is {MAX_PARALLEL}"
        )
    place = message.workspace
    return Request(
        message.source.workflow,
        message.message,
        dict(message.inputs),
        dict(message.labels),
        message.provider,
        message.model,
        message.max_parallel,
        WorkspaceRequest(
            place.directory,
            place.no_worktree,
            place.git_url,
            place.git_ref,
            place.branch,
            place.base_branch,
        ),
        budget_override=budget_from(message.budget),
        digest=_digest(message) if message.idempotency_key else "",
    )


def idempotency_key(message: api.StartRunRequest) -> str | None:
    return sha256(message.idempotency_key.encode()).hexdigest() if message.idempotency_key else None


def _digest(message: api.StartRunRequest) -> str:
    essence = api.StartRunRequest()
    essence.CopyFrom(message)
    essence.wait = False
    return sha256(essence.SerializeToString(deterministic=True)).hexdigest()


def run_message(run: Run) -> api.Run:
    ending = run.ending
    message = api.Run(
        run_id=run.id,
        workflow=run.workflow,
        status=STATUS_TO_WIRE[run.status],
        error=ending.error,
        invocation=run.invocation,
        labels=run.request.labels,
        parent_run_id=run.parent_id or "",
        outcome=ending.outcome,
        result_node_id=ending.result_node,
    )
    message.created_at.FromNanoseconds(int(run.created_at * 1e9))
    message.updated_at.FromNanoseconds(int(run.updated_at * 1e9))
    if run.totals is not None:
        message.metadata.MergeFromString(run.totals)
    if run.place:
        message.directory, message.branch = run.place.directory, run.place.branch
    if run.request.budget != Budget():
        message.budget.CopyFrom(limit_from(run.request.budget))
    if gate := ending.gate:
        message.gate.CopyFrom(
            api.Gate(
                run_id=gate.run_id,
                node_id=gate.node_id,
                iteration=gate.iteration,
                message=gate.message,
                decisions=gate.decisions,
            )
        )
    return message


def graph_nodes(workflow: Workflow) -> list[api.GraphNode]:
    return [
        api.GraphNode(
            node_id=node.id,
            kind=node.kind,
            depends_on=node.depends_on,
            provider=node.action.provider if isinstance(node.action, Work) else "",
            model=node.action.model if isinstance(node.action, Work) else "",
        )
        for node in workflow.graph.nodes.values()
    ]
