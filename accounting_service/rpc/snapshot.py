"""GetResumeSnapshot and ReadOutput."""

from sqlalchemy import Connection

from accounting_service.ledger.entries import output_of
from accounting_service.ledger.names import check_node, check_run_id
from accounting_service.ledger.nodes import Attempt, Outcome, went_ahead
from accounting_service.ledger.records import fill_record, has_whole_output
from accounting_service.rpc.totals import run_usage
from accounting_service.store import events, nodes
from accounting_service.store.events import Identity
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import NodeRecord
from service_kit.errors import NotFound
from service_kit.paging import (
    ITEM_OVERHEAD_BYTES,
    MAX_PAGE_BYTES,
    decode_page_token,
    encode_page_token,
    page_size,
)

MAX_INLINE_BYTES = 256 * 1024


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

    stored = nodes.current_after(connection, run_id, after or ("", ""), size + 1)
    latest = {key: node.attempts[-1] for key, node in stored}
    passed_over = [key for key, attempt in latest.items() if not went_ahead(attempt)]
    earlier = nodes.latest_that_went_ahead(connection, passed_over)
    records = response.nodes
    to_fetch: list[tuple[NodeRecord, list[Identity]]] = []
    page_bytes = 0
    for key, attempt in latest.items():
        record = with_output = records.add()
        fill_record(record, key, attempt)
        if key in earlier:
            attempt, with_output = earlier[key], record.earlier
            fill_record(with_output, key, attempt)
        output_bytes = with_output.output_bytes
        fetched_bytes = output_bytes if output_bytes <= MAX_INLINE_BYTES else 0
        page_bytes += record.ByteSize() + fetched_bytes + ITEM_OVERHEAD_BYTES
        if len(records) > size or page_bytes > MAX_PAGE_BYTES:
            del records[-1]
            response.next_page_token = encode_page_token(records[-1].node_id, records[-1].iteration)
            break
        if fetched_bytes:
            to_fetch.append((with_output, _parts_of(run_id, attempt)))
    texts = read_parts(connection, [part for _, parts in to_fetch for part in parts])
    for record, parts in to_fetch:
        record.output, record.output_bytes = "".join(texts[part] for part in parts), 0
    return response


def _parts_of(run_id: str, attempt: Attempt) -> list[Identity]:
    sequences = [sequence for sequence, _ in attempt.chunks] + [attempt.end.sequence]
    return [(run_id, attempt.invocation, sequence) for sequence in sequences]


def output_parts(connection: Connection, request: pb.ReadOutputRequest) -> list[Identity]:
    check_node(request.node_id, request.iteration)
    key = (check_run_id(request.run_id), request.node_id, request.iteration)
    name = f"node {request.node_id} of run {request.run_id}"
    node = nodes.load_current(connection, [key]).get(key)
    attempt = node.attempts[-1] if node else None
    if attempt and request.earlier:
        if went_ahead(attempt):
            raise NotFound(f"{name} has no earlier record; read its output without `earlier`")
        attempt = nodes.latest_that_went_ahead(connection, [key]).get(key)
    if attempt is None or attempt.end.outcome is not Outcome.COMPLETED:
        raise NotFound(f"{name} has not completed, so it has no output")
    if attempt.output_pruned:
        raise NotFound(f"the output of {name} has been pruned")
    if not has_whole_output(attempt):
        raise NotFound(f"part of the output of {name} is not recorded")
    return _parts_of(request.run_id, attempt)


def read_parts(connection: Connection, parts: list[Identity]) -> dict[Identity, str]:
    texts = {}
    for part, stored in events.find(connection, parts).items():
        if stored.digest is not None:
            raise NotFound(f"the outputs of run {part[0]} have been pruned")
        texts[part] = output_of(Event.FromString(stored.body))
    return texts
