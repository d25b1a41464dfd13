"""Between the contract's messages and the executor's values, with the limits on requests."""

import time
from hashlib import sha256

import msgspec

from executor_service.engine.budgets import budget_from, limit_from
from executor_service.graph.model import Budget, Work, Workflow
from executor_service.lifecycle.run import Request, Run, Status
from executor_service.lifecycle.table import is_due
from executor_service.store.files import Files
from executor_service.workspaces.model import WorkspaceRequest
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.callers import Caller
from service_kit.errors import InvalidArgument
from service_kit.masking import mask

MAX_PARALLEL = 1000
MAX_PAYLOAD_BYTES = 256 * 1024

STATUS_TO_WIRE = {status: getattr(api, f"RUN_STATUS_{status.name}") for status in Status}
STATUS_FROM_WIRE = {number: status for status, number in STATUS_TO_WIRE.items()}


def files_from(source: api.WorkflowFiles) -> Files:
    if not source.files:
        raise InvalidArgument("`files` is empty; send the workflow's text under any path")
    return Files.of(source.files)


def reload_from(message: api.ResumeRunRequest | api.ForkRunRequest) -> tuple[Files, str] | None:
    if not message.HasField("reload"):
        return None
    return files_from(message.reload), message.reload.workflow


def request_from(message: api.StartRunRequest) -> Request:
    if message.max_parallel > MAX_PARALLEL:
        raise InvalidArgument(
            f"max_parallel is {message.max_parallel}; the limit is {MAX_PARALLEL}"
        )
    asked = message.workspace
    return Request(
        message.source.workflow,
        message.message,
        dict(message.inputs),
        dict(message.labels),
        message.provider,
        message.model,
        message.max_parallel,
        WorkspaceRequest(
            asked.directory,
            asked.no_worktree,
            asked.git_url,
            asked.git_ref,
            asked.branch,
            asked.base_branch,
        ),
        budget_override=budget_from(message.budget),
        first_release=False,
        digest=_digest(message) if message.idempotency_key else "",
    )


def signal_from(message: api.SignalRunRequest) -> tuple[str, str]:
    """The event, and its payload on one line."""
    if not message.event or "\0" in message.event:
        raise InvalidArgument("`event` must name the event")
    if len(message.payload.encode()) > MAX_PAYLOAD_BYTES:
        raise InvalidArgument(f"a signal's payload may have {MAX_PAYLOAD_BYTES // 1024} KiB")
    try:
        return message.event, message.payload and msgspec.json.format(message.payload, indent=-1)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(f"the payload is not JSON: {error}") from None


def idempotency_key(message: api.StartRunRequest, caller: Caller) -> str | None:
    """Each team has keys of its own."""
    key = message.idempotency_key
    return sha256(key.encode()).hexdigest() + caller.team if key else None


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
        owner=run.owner,
        project=run.project,
        team=run.team,
        message=mask(run.request.message),
    )
    message.created_at.FromNanoseconds(int(run.created_at * 1e9))
    message.updated_at.FromNanoseconds(int(run.updated_at * 1e9))
    if run.totals is not None:
        message.metadata.MergeFromString(run.totals)
    if workspace := run.workspace:
        message.directory, message.branch = workspace.directory, workspace.branch
        if workspace.start_commit:
            message.started_from.ref = workspace.start_ref
            message.started_from.commit = workspace.start_commit
    if run.status is Status.PAUSED:
        message.pause.reason, message.pause.due = ending.pause or "", is_due(run, time.time())
        message.pause.events.extend(ending.events)
        if run.wake_at:
            message.pause.until.FromMilliseconds(int(run.wake_at * 1000))
    if fork := run.request.fork:
        message.forked_from_run_id, message.forked_from_node_id = fork.run_id, fork.node
        message.taken_node_ids.extend(fork.taken)
    for past in run.answers:
        answer = message.answers.add(gate_id=past.gate_id, node_id=past.node_id, by=past.by)
        answer.decision, answer.comment = past.decision, mask(past.comment)
        answer.at.FromNanoseconds(int(past.at * 1e9))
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
                gate_id=gate.id,
                reply=gate.reply,
                several=gate.several,
            )
        )
        if gate.deadline:
            message.gate.deadline.FromMilliseconds(int(gate.deadline * 1000))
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
