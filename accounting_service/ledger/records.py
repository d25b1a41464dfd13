"""What a resume is told about a node."""

from accounting_service.ledger.nodes import COPIED_OUTPUT_BYTES, Attempt, NodeKey, Outcome
from runtally_api.accounting.v1 import usage_pb2

_STATES = {
    Outcome.NONE: usage_pb2.NODE_STATE_STARTED,
    Outcome.COMPLETED: usage_pb2.NODE_STATE_COMPLETED,
    Outcome.FAILED: usage_pb2.NODE_STATE_FAILED,
    Outcome.STOPPED: usage_pb2.NODE_STATE_STOPPED,
    Outcome.SKIPPED: usage_pb2.NODE_STATE_SKIPPED,
}


def fill_record(record: usage_pb2.NodeRecord, key: NodeKey, latest: Attempt) -> None:
    """An output that the node has no copy of is given by its size."""
    end = latest.end
    record.node_id, record.iteration, record.invocation = key[1], key[2], latest.invocation
    record.state = _STATES[end.outcome]
    record.fingerprint = end.fingerprint or latest.start.fingerprint
    record.resume_state = end.resume_state or latest.start.resume_state
    record.session_id = latest.session_id or latest.start.continues_session
    if end.outcome is not Outcome.COMPLETED:
        record.error, record.stop_reason, record.not_sent = end.text, end.stop_reason, end.not_sent
        return
    if end.structured:
        record.structured = True
    if latest.output_pruned:
        record.output_pruned = True
    elif not has_whole_output(latest):
        record.state = usage_pb2.NODE_STATE_STARTED
        record.error = "it completed, but part of its output is not recorded"
    elif latest.chunks or end.output_bytes > COPIED_OUTPUT_BYTES:
        record.output_bytes = end.output_bytes + sum(size for _, size in latest.chunks)
    else:
        record.output = end.text


def has_whole_output(attempt: Attempt) -> bool:
    return len(attempt.chunks) >= attempt.end.output_chunks
