"""A run as its reports see it, put together from what the two services answered."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import MAX_PREC, Decimal, localcontext

from runtally.reports.figures import LEGS
from runtally_api import SHORT_ID_LENGTH
from runtally_api.accounting.v1 import events_pb2, usage_pb2
from runtally_api.accounting.v1.accounting_pb2 import GetRunBreakdownResponse, RecordedRun
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import Call, NodeRecord, Totals
from runtally_api.executor.v1 import executor_pb2
from runtally_api.executor.v1.executor_pb2 import Changes, GraphNode, Run


def _short_names(members: Iterable[tuple[str, int]], prefix: str) -> dict[int, str]:
    return {number: name.removeprefix(prefix).lower() for name, number in members if number}


RUN_STATUSES = _short_names(executor_pb2.RunStatus.items(), "RUN_STATUS_")
CALL_STATES = _short_names(usage_pb2.CallState.items(), "CALL_STATE_")
STOP_REASONS = _short_names(events_pb2.StopReason.items(), "STOP_REASON_")
NOTHING_SPENT = Totals(
    input_tokens=0, output_tokens=0, cost_usd="0", complete=True, cost_complete=True
)
NOTHING_KNOWN = Totals(complete=False, cost_complete=False)

_ENDED_STATES: dict[int, str] = {
    usage_pb2.NODE_STATE_COMPLETED: "completed",
    usage_pb2.NODE_STATE_FAILED: "failed",
    usage_pb2.NODE_STATE_SKIPPED: "skipped",
}
STOPPED_STATES: dict[int, str] = {
    events_pb2.STOP_REASON_SUPERSEDED: "superseded",
    events_pb2.STOP_REASON_TIMEOUT: "failed",
    events_pb2.STOP_REASON_IDLE_TIMEOUT: "failed",
    events_pb2.STOP_REASON_BUDGET: "failed",
}
# They make no call of their own, so a cancel leaves nothing uncertain about them.
_ENDED_BY_A_CANCEL = ("cancel", "approval", "wait", "loop_group", "workflow")
_UNFINISHED = (executor_pb2.RUN_STATUS_RUNNING, executor_pb2.RUN_STATUS_PAUSED)
_INNER_SEPARATOR = re.compile("[.:]")
_OUR_ID = re.compile("[0-9a-f]{32}")


@dataclass(slots=True)
class NodeView:
    node: GraphNode
    state: str
    usage: Totals
    # Empty if the node has not started.
    record: NodeRecord
    restored: bool
    # An output that the record does not hold. Kept out of it, since protobuf copies on each read.
    large_output: str = ""

    @property
    def output(self) -> str:
        return (self.large_output or self.record.output) if self.state == "completed" else ""

    @property
    def state_in_words(self) -> str:
        return f"{self.state} (restored)" if self.restored else self.state


@dataclass(slots=True)
class RunView:
    run: Run
    usage: Totals
    completed_usage: Totals
    missing_events: int
    nodes: dict[str, NodeView]
    calls: list[Call]
    breakdown: GetRunBreakdownResponse
    # False if only accounting knows the run, so that runtally cannot resume it.
    executed: bool
    # These cost further reads, which `gather_run` leaves to those who need them.
    seconds_by_node: dict[str, float] = field(default_factory=dict)
    result: str = ""
    changes: Changes | None = None

    @property
    def status(self) -> str:
        """Is "unknown" if another orchestrator recorded the run and did not say how it ended."""
        return RUN_STATUSES.get(self.run.status, "unknown")

    @property
    def stopped_calls(self) -> list[Call]:
        stopped = (usage_pb2.CALL_STATE_STOPPED, usage_pb2.CALL_STATE_UNCERTAIN)
        return [call for call in self.calls if call.state in stopped]


def recorded_run(recorded: RecordedRun) -> Run:
    """A run that only accounting knows, in the executor's terms."""
    run = Run(
        run_id=recorded.run_id,
        workflow=recorded.workflow,
        error=recorded.error,
        invocation=recorded.invocation,
        labels=recorded.labels,
        parent_run_id=recorded.parent_run_id,
        project=recorded.project,
        owner=recorded.user,
        created_at=recorded.started_at,
        updated_at=recorded.updated_at,
    )
    if recorded.status in RUN_STATUSES.values():
        run.status = executor_pb2.RunStatus.Value(f"RUN_STATUS_{recorded.status.upper()}")
    if recorded.HasField("usage"):
        run.metadata.usage.CopyFrom(recorded.usage)
    return run


def short_id(run_id: str) -> str:
    """The start of one of our own ids is enough to name a run."""
    return run_id[:SHORT_ID_LENGTH] if _OUR_ID.fullmatch(run_id) else run_id


def waits_for_provider(resume_state: str) -> bool:
    """The executor's note on a failed attempt says when its provider is to be asked again."""
    return '"retry_at":' in resume_state


def starting_point(run: Run) -> str:
    """Such as "origin/main at 1a2b3c4d5e6f". Empty for a run outside git."""
    ref, commit = run.started_from.ref, run.started_from.commit
    return commit[:12] if commit.startswith(ref) else f"{ref} at {commit[:12]}"


def fork_origin(run: Run) -> str:
    original = run.forked_from_run_id
    return original and f"{short_id(original)}, at node {run.forked_from_node_id}"


def call_usage(call: Call) -> Totals | None:
    return call.usage if call.HasField("usage") else None


def call_name(call: Call, run_id: str) -> str:
    """Its node, its iteration, and its run if that is a sub-run of `run_id`."""
    iteration = call.iteration and f" [{call.iteration}]"
    return f"{call.node_id}{iteration}{'' if call.run_id == run_id else f' in {call.run_id}'}"


def call_outcome(call: Call) -> str:
    reason = STOP_REASONS.get(call.stop_reason)
    return f"{CALL_STATES[call.state]} ({reason})" if reason else CALL_STATES[call.state]


def top_level_id(node_id: str, top_level: Container[str]) -> str:
    """The node that a group's body ("group.node") or a helper ("node:check") belongs to."""
    if node_id not in top_level:
        for separator in _INNER_SEPARATOR.finditer(node_id):
            if (outer := node_id[: separator.start()]) in top_level:
                return outer
    return node_id


def implied_graph(events: Sequence[Event]) -> list[GraphNode]:
    """The nodes of a run that only accounting knows, in the order of their first events."""
    node_ids: dict[str, str] = {}
    for event in events:
        if event.node_id and not node_ids.get(event.node_id):
            node_ids[event.node_id] = event.node_started.kind
    outermost = (
        node_id
        for node_id in node_ids
        if not any(node_id[: at.start()] in node_ids for at in _INNER_SEPARATOR.finditer(node_id))
    )
    return [GraphNode(node_id=node_id, kind=node_ids[node_id]) for node_id in outermost]


def node_views(
    run: Run,
    graph: Sequence[GraphNode],
    records: Sequence[NodeRecord],
    by_node: Mapping[str, Totals],
    missing_events: int,
) -> dict[str, NodeView]:
    nodes = {node.node_id: node for node in graph}
    spent: dict[str, list[Totals]] = defaultdict(list)
    for node_id, totals in by_node.items():
        spent[top_level_id(node_id, nodes)].append(totals)
    latest: dict[str, NodeRecord] = {}
    for record in records:
        earlier = latest.get(record.node_id)
        if earlier is None or earlier.iteration:
            latest[record.node_id] = record
    nothing = NOTHING_KNOWN if missing_events else NOTHING_SPENT
    not_started = NodeRecord()
    views = {}
    for node_id, node in nodes.items():
        record = latest.get(node_id, not_started)
        state = _node_state(run, node, record)
        usage = add_totals(spent[node_id]) if node_id in spent else nothing
        is_taken = node_id in run.taken_node_ids and record.invocation == 1
        restored = state == "completed" and (is_taken or record.invocation < run.invocation)
        views[node_id] = NodeView(node, state, usage, record, restored)
    return views


def _node_state(run: Run, node: GraphNode, record: NodeRecord) -> str:
    # A skip is decided anew by each invocation, and this one has not reached the node.
    skipped_before = record.state == usage_pb2.NODE_STATE_SKIPPED and (
        record.invocation < run.invocation and run.status in _UNFINISHED
    )
    if not record.state or skipped_before:
        return "pending"
    if run.status in _UNFINISHED and waits_for_provider(record.resume_state):
        return "waiting"
    # The end of one iteration is not the end of a workflow's loop.
    if not (record.iteration and node.kind in ("loop", "loop_group")):
        if record.state in _ENDED_STATES:
            return _ENDED_STATES[record.state]
        if record.state == usage_pb2.NODE_STATE_STOPPED:
            interrupted = "pending" if record.not_sent else "uncertain"
            return STOPPED_STATES.get(record.stop_reason, interrupted)
    if run.status == executor_pb2.RUN_STATUS_PAUSED and _waits_at_gate(run, node):
        return "paused"
    # Before such a pause every call has ended, so a node that is unfinished holds a wait.
    if run.pause.reason in ("wait", "quota") or (node.kind == "wait" and run.status in _UNFINISHED):
        return "waiting"
    if node.kind in _ENDED_BY_A_CANCEL and run.status == executor_pb2.RUN_STATUS_CANCELLED:
        return "cancelled"
    live = run.status in (executor_pb2.RUN_STATUS_RUNNING, executor_pb2.RUN_STATUS_UNSPECIFIED)
    if live and record.invocation >= run.invocation:
        return "running"
    # Just after its answer, the run has not come back to a gate yet.
    return "pending" if node.kind == "approval" and run.status in _UNFINISHED else "uncertain"


def _waits_at_gate(run: Run, node: GraphNode) -> bool:
    if node.kind == "approval":
        return True
    if not run.HasField("gate"):
        return False
    # A run shows one gate at a time, and these may hold another.
    if node.kind in ("workflow", "loop_group"):
        return True
    return (
        run.gate.run_id in ("", run.run_id)
        and top_level_id(run.gate.node_id, (node.node_id,)) == node.node_id
    )


def add_totals(parts: Sequence[Totals]) -> Totals:
    """The sum is a lower bound if any part is."""
    if len(parts) == 1:
        return parts[0]
    total = Totals(
        complete=all(part.complete for part in parts),
        cost_complete=all(part.cost_complete for part in parts),
    )
    for leg in LEGS:
        if counts := [getattr(part, leg) for part in parts if part.HasField(leg)]:
            setattr(total, leg, sum(counts))
    if costs := [Decimal(part.cost_usd) for part in parts if part.HasField("cost_usd")]:
        with localcontext(prec=MAX_PREC):
            total.cost_usd = f"{sum(costs, Decimal()).normalize():f}"
    return total
