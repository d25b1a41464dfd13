"""ListCalls."""

import heapq
from collections.abc import Iterator, Mapping
from typing import Any

from sqlalchemy import Connection

from accounting_service.ledger.counting import Figure, amount_of, as_lower_bound, count, has_usage
from accounting_service.ledger.entries import MAX_NOTES
from accounting_service.ledger.nodes import Attempt, NodeKey, Outcome, start_order
from accounting_service.ledger.periods import to_timestamp
from accounting_service.ledger.runs import Run, has_gap, last_closed_invocation
from accounting_service.ledger.sums import Fate, Sum, add_to, to_totals
from accounting_service.rpc.totals import MAX_UINT32, find_tree
from accounting_service.store import nodes
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1 import usage_pb2
from runtally_api.accounting.v1.events_pb2 import STOP_REASON_LEASE_LOST
from service_kit.errors import InvalidArgument
from service_kit.paging import decode_page_token, fill_page, page_size
from service_kit.session_ids import whole_session

_CUT_SHORT = (usage_pb2.CALL_STATE_STOPPED, usage_pb2.CALL_STATE_UNCERTAIN)
_ROUGH_COST = "the cost is not exact: the rate that applied is not known, or there are other fees"


def list_calls(connection: Connection, request: pb.ListCallsRequest) -> pb.ListCallsResponse:
    size = page_size(request.page_size, default=1000, maximum=10_000)
    after = decode_page_token(request.page_token, int, int, int, str, str, str, int) or (0, 0, 0)
    if min(after[:3]) < 0 or max(after[1:3]) > MAX_UINT32:
        raise InvalidArgument("page_token is not one that ListCalls gave out; start without one")
    tree = find_tree(connection, request.run_id)
    last_closed = {run_id: last_closed_invocation(run) for run_id, run in tree.items()}

    def calls() -> Iterator[tuple[tuple[Any, ...], usage_pb2.Call]]:
        for position, key, attempt in _attempts_after(connection, tree, after, 2 * size):
            figure = count(attempt, last_closed[key[0]])
            if has_gap(tree[key[0]], attempt.invocation):
                # Some of its reports may be among the missing events.
                figure = as_lower_bound(attempt, figure)
            if _is_listed(attempt, figure):
                yield position, _to_call(key, attempt, figure, tree[key[0]].prices)

    response = pb.ListCallsResponse()
    response.next_page_token = fill_page(response.calls, calls(), size)
    return response


def _attempts_after(
    connection: Connection, tree: Mapping[str, Run], after: tuple[Any, ...], at_once: int
) -> Iterator[tuple[tuple[Any, ...], NodeKey, Attempt]]:
    """Oldest first."""
    ahead: list[tuple[tuple[Any, ...], NodeKey, Attempt]] = []
    for first_start, key, node in nodes.pages_by_start(connection, tree, after[:3], at_once):
        while ahead and ahead[0][0][:3] < first_start:
            yield heapq.heappop(ahead)
        for attempt in node.attempts:
            position = (*start_order(attempt), *key, attempt.number)
            if position > after:
                heapq.heappush(ahead, (position, key, attempt))
    while ahead:
        yield heapq.heappop(ahead)


def _is_listed(attempt: Attempt, figure: Figure) -> bool:
    return figure.state != usage_pb2.CALL_STATE_UNSPECIFIED and bool(
        attempt.start.provider
        or has_usage(attempt)
        or attempt.end.outcome is Outcome.STOPPED
        or figure.state in _CUT_SHORT
    )


def _to_call(
    key: NodeKey, attempt: Attempt, figure: Figure, prices: Mapping[int, str]
) -> usage_pb2.Call:
    start, end = attempt.start, attempt.end
    call = usage_pb2.Call(
        run_id=key[0],
        node_id=key[1],
        iteration=key[2],
        invocation=attempt.invocation,
        attempt=attempt.number,
        kind=start.kind,
        provider=start.provider,
        model=start.model,
        state=figure.state,
        stop_reason=end.stop_reason,
        error="" if end.outcome is Outcome.COMPLETED else end.text,
        session_id=whole_session(attempt.session_id or start.continues_session),
        started_at=to_timestamp(attempt.started_at),
        ended_at=to_timestamp(end.time) if end.outcome else None,
        repeated=figure.fate is Fate.REPEATED,
        continued=attempt.continued is not None,
        notes=attempt.notes,
    )
    amount = amount_of(figure)
    if figure.state != usage_pb2.CALL_STATE_NOT_SENT and (amount.reports or not amount.short):
        call.usage.CopyFrom(to_totals(amount))
        _add_models(call, figure, prices)
    if figure.disagreement:
        call.notes.append(figure.disagreement)
    if amount.roughly_priced:
        call.notes.append(_ROUGH_COST)
    if figure.state in _CUT_SHORT:
        if not end.outcome:
            call.stop_reason = STOP_REASON_LEASE_LOST
        call.usage_until_stop.CopyFrom(_until_stop(attempt, amount))
    return call


def _add_models(call: usage_pb2.Call, figure: Figure, prices: Mapping[int, str]) -> None:
    by_model: dict[str, Sum] = {}
    used: dict[str, set[str]] = {}
    for line in figure.lines:
        add_to(by_model, line.model, line.amount)
        if line.price in prices:
            used.setdefault(line.model, set()).add(prices[line.price])
    for model, amount in by_model.items():
        call.usage_by_model[model].CopyFrom(to_totals(amount))
    for model, descriptions in used.items():
        call.price_by_model[model] = " and ".join(sorted(descriptions))
    call.assumed_models.extend(sorted({line.model for line in figure.lines if line.model_assumed}))
    unpriced = sorted({line.unpriced for line in figure.lines if line.unpriced})
    call.notes.extend(f"no price for {name}" for name in unpriced[:MAX_NOTES])


def _until_stop(attempt: Attempt, amount: Sum) -> usage_pb2.UsageUntilStop:
    stopped_at = attempt.end.time if attempt.end.outcome else attempt.last_event_at
    reported_at = attempt.last_report_at
    return usage_pb2.UsageUntilStop(
        reports=amount.reports,
        last_report_at=None if reported_at is None else to_timestamp(reported_at),
        elapsed_ms=min(max(0, stopped_at - attempt.started_at) // 1000, MAX_UINT32),
    )
