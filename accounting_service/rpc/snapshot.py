"""GetResumeSnapshot and ReadOutput."""

from sqlalchemy import Connection

from accounting_service.ledger.entries import output_of
from accounting_service.ledger.names import check_node, check_run_id
from accounting_service.ledger.nodes import COPIED_OUTPUT_BYTES, Attempt, Outcome
from accounting_service.rpc.pages import ITEM_OVERHEAD_BYTES, MAX_PAGE_BYTES
from accounting_service.rpc.totals import run_usage
from accounting_service.store import events, nodes
from accounting_service.store.events import Identity
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1 import usage_pb2
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.errors import NotFound
from service_kit.paging import decode_page_token, encode_page_token, page_size

MAX_INLINE_BYTES = 256 * 1024

_STATES = {
    Outcome.NONE: usage_pb2.NODE_STATE_STARTED,
    Outcome.COMPLETED: usage_pb2.NODE_STATE_COMPLETED,
    Outcome.FAILED: usage_pb2.NODE_STATE_FAILED,
    Outcome.STOPPED: usage_pb2.NODE_STATE_STOPPED,
    Outcome.SKIPPED: usage_pb2.NODE_STATE_SKIPPED,
}


def snapshot(
    connection: Connection, request: pb.GetResumeSnapshotRequest
) -> pb.GetResumeSnapshotResponse:
    run_id = check_run_id(request.run_id)
    size = page_size(request.page_size, default=5000, maximum=5000)
    after = decode_page_token(request.page_token, str, str)
    response = pb.GetResumeSnapshotResponse()
    if after is None:
        totals = run_usage(connection, run_id, request.expected)
        response.usage.CopyFrom(totals.usage)
        response.completed_usage.CopyFrom(totals.completed_usage)
        response.missing_events = totals.missing_events

    records = response.nodes
    to_fetch: list[tuple[usage_pb2.NodeRecord, list[Identity]]] = []
    page_bytes = 0
    found = nodes.current_after(connection, run_id, after or ("", ""), size + 1)
    for index, (node_id, iteration, node) in enumerate(found):
        attempt = node.attempts[-1]
        record = records.add()
        record.node_id, record.iteration = node_id, iteration
        _describe(record, attempt)
        is_inline = record.output_bytes <= MAX_INLINE_BYTES
        page_bytes += (
            record.ByteSize() + (record.output_bytes if is_inline else 0) + ITEM_OVERHEAD_BYTES
        )
        if index == size or page_bytes > MAX_PAGE_BYTES:
            del records[-1]
            response.next_page_token = encode_page_token(*found[index - 1][:2])
            break
        if record.output_bytes and is_inline:
            to_fetch.append((record, _parts_of(run_id, attempt)))

    texts = read_parts(connection, [part for _, parts in to_fetch for part in parts])
    for record, parts in to_fetch:
        record.output, record.output_bytes = "".join(texts[part] for part in parts), 0
    return response


def _describe(record: usage_pb2.NodeRecord, attempt: Attempt) -> None:
    end = attempt.end
    record.state = _STATES[end.outcome]
    record.invocation = attempt.invocation
    record.fingerprint = end.fingerprint or attempt.start.fingerprint
    if attempt.session_id:
        record.session_id = attempt.session_id
    if end.outcome is not Outcome.COMPLETED:
        record.error = end.text
        record.stop_reason = end.stop_reason
        record.not_sent = end.not_sent
        return
    if end.structured:
        record.structured = True
    if attempt.output_pruned:
        record.output_pruned = True
    elif not attempt.chunks and not end.output_chunks and end.output_bytes <= COPIED_OUTPUT_BYTES:
        record.output = end.text
    elif _has_whole_output(attempt):
        record.output_bytes = end.output_bytes + sum(size for _, size in attempt.chunks)
    else:
        record.state = usage_pb2.NODE_STATE_STARTED
        record.error = "it completed, but part of its output is not recorded"


def _has_whole_output(attempt: Attempt) -> bool:
    return len(attempt.chunks) >= attempt.end.output_chunks


def _parts_of(run_id: str, attempt: Attempt) -> list[Identity]:
    sequences = [sequence for sequence, _ in attempt.chunks] + [attempt.end.sequence]
    return [(run_id, attempt.invocation, sequence) for sequence in sequences]


def output_parts(connection: Connection, request: pb.ReadOutputRequest) -> list[Identity]:
    check_node(request.node_id, request.iteration)
    key = (check_run_id(request.run_id), request.node_id, request.iteration)
    name = f"node {request.node_id} of run {request.run_id}"
    node = nodes.load_current(connection, [key]).get(key)
    if node is None or (attempt := node.attempts[-1]).end.outcome is not Outcome.COMPLETED:
        raise NotFound(f"{name} has not completed, so it has no output")
    if attempt.output_pruned:
        raise NotFound(f"the output of {name} has been pruned")
    if not _has_whole_output(attempt):
        raise NotFound(f"part of the output of {name} is not recorded")
    return _parts_of(request.run_id, attempt)


def read_parts(connection: Connection, parts: list[Identity]) -> dict[Identity, str]:
    texts = {}
    for part, (body, digest) in events.bodies_of(connection, parts).items():
        if digest is not None:
            raise NotFound(f"the outputs of run {part[0]} have been pruned")
        texts[part] = output_of(Event.FromString(body))
    return texts
