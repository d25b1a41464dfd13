"""A run as JSON. Scripts rely on these names: add to them, and keep what is there."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from runtally.reports.figures import cache_hit_rate, cost_share, totals_json
from runtally.reports.run_view import (
    CALL_STATES,
    RUN_STATUSES,
    STOP_REASONS,
    NodeView,
    RunView,
    call_usage,
)
from runtally_api.accounting.v1.spend_pb2 import Waste
from runtally_api.accounting.v1.usage_pb2 import Call, Totals
from runtally_api.executor.v1.executor_pb2 import Answer, Run
from service_kit.session_ids import whole_session

Json = dict[str, Any]


def run_json(view: RunView) -> Json:
    """What `run`, `resume`, `approve`, `reject` and `show` print."""
    return run_header_json(view.run) | {
        "usage": totals_json(view.usage),
        "completed_usage": totals_json(view.completed_usage),
        "artifacts_directory": view.run.artifacts_directory or None,
        "missing_events": view.missing_events,
        "unpriced": list(view.breakdown.unpriced),
        "nodes": {node_id: _node_json(node) for node_id, node in view.nodes.items()},
        "calls": [_call_json(call) for call in view.calls],
        "stopped_calls": [_call_json(call) for call in view.stopped_calls],
    }


def report_json(view: RunView) -> Json:
    """`run_json`, and the total split in several ways."""
    return run_json(view) | breakdown_json(view)


def breakdown_json(view: RunView) -> Json:
    breakdown = view.breakdown
    return {
        "by_node": keyed_json(breakdown.by_node),
        "by_model": keyed_json(breakdown.by_model),
        "by_invocation": keyed_json(breakdown.by_invocation),
        **efficiency_json(view.usage, breakdown.waste),
    }


def run_header_json(run: Run) -> Json:
    """What the executor itself knows of a run; one item of `runs --json`."""
    metadata, gate, start, pause = run.metadata, run.gate, run.started_from, run.pause
    return {
        "run_id": run.run_id,
        "workflow": run.workflow,
        "status": RUN_STATUSES.get(run.status, "unknown"),
        "error": run.error or None,
        "message": run.message,
        "project": run.project or None,
        "owner": run.owner or None,
        "team": run.team or None,
        "started_from": {"ref": start.ref, "commit": start.commit} if start.commit else None,
        "pause": {
            "reason": pause.reason,
            "until": time_json(pause.until),
            "events": [*pause.events],
        }
        if pause.reason
        else None,
        "answers": [_answer_json(answer) for answer in run.answers],
        "invocation": run.invocation,
        "labels": dict(sorted(run.labels.items())),
        "parent_run_id": run.parent_run_id or None,
        "forked_from": {"run_id": run.forked_from_run_id, "node": run.forked_from_node_id}
        if run.forked_from_run_id
        else None,
        "created_at": time_json(run.created_at),
        "updated_at": time_json(run.updated_at),
        "directory": run.directory or None,
        "branch": run.branch or None,
        "outcome": run.outcome or None,
        "result_node": run.result_node_id or None,
        "gate": {
            "id": gate.gate_id,
            "run_id": gate.run_id,
            "node": gate.node_id,
            "message": gate.message,
            "decisions": list(gate.decisions),
            "reply": gate.reply or None,
            "several": gate.several,
            "deadline": time_json(gate.deadline),
        }
        if run.HasField("gate")
        else None,
        "metadata": {
            "usage": totals_json(metadata.usage),
            "completed_usage": totals_json(metadata.completed_usage)
            if metadata.HasField("completed_usage")
            else None,
        }
        if metadata.HasField("usage")
        else None,
    }


def efficiency_json(usage: Totals, waste: Waste) -> Json:
    return {
        "waste": {
            "failed": totals_json(waste.failed),
            "superseded": totals_json(waste.superseded),
            "repeated": totals_json(waste.repeated),
            "total": totals_json(waste.total),
        },
        "waste_share": cost_share(waste.total, usage).json(),
        "cache_hit_rate": cache_hit_rate(usage).json(),
    }


def time_json(time: Timestamp) -> str | None:
    return time.ToJsonString() if time.seconds else None


def keyed_json(totals: Mapping[Any, Totals]) -> Json:
    return {str(key): totals_json(totals[key]) for key in sorted(totals)}


def _answer_json(answer: Answer) -> Json:
    return {
        "gate": answer.gate_id,
        "node": answer.node_id,
        "decision": answer.decision,
        "comment": answer.comment,
        "by": answer.by or None,
        "at": time_json(answer.at),
    }


def _node_json(view: NodeView) -> Json:
    record = view.record
    return {
        "state": view.state,
        "output": view.output,
        "restored": view.restored,
        "usage": totals_json(view.usage),
        "kind": view.node.kind or None,
        "error": None if view.state == "skipped" else record.error or None,
        "skip_reason": record.error if view.state == "skipped" else None,
        "stop_reason": STOP_REASONS.get(record.stop_reason),
        "session_id": whole_session(record.session_id) or None,
        "output_pruned": record.output_pruned,
    }


def _call_json(call: Call) -> Json:
    until_stop = call.usage_until_stop
    return {
        "node": call.node_id,
        "state": CALL_STATES.get(call.state),
        "stop_reason": STOP_REASONS.get(call.stop_reason),
        "session_id": call.session_id or None,
        "usage": totals_json(call_usage(call)),
        "usage_by_model": keyed_json(call.usage_by_model),
        "usage_until_stop": {
            "reports": until_stop.reports,
            "last_report_at": time_json(until_stop.last_report_at),
            "elapsed_ms": until_stop.elapsed_ms,
        }
        if call.HasField("usage_until_stop")
        else None,
        "run_id": call.run_id,
        "invocation": call.invocation,
        "iteration": call.iteration or None,
        "attempt": call.attempt,
        "provider": call.provider or None,
        "model": call.model or None,
        "assumed_models": list(call.assumed_models),
        "price_by_model": dict(call.price_by_model),
        "error": call.error or None,
        "repeated": call.repeated,
        "continued": call.continued,
        "notes": list(call.notes),
        "started_at": time_json(call.started_at),
        "ended_at": time_json(call.ended_at),
    }
