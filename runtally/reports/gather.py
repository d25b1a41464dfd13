"""Asks the two services for what a run's view needs."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

import grpc

from runtally.reports.run_view import (
    NOTHING_SPENT,
    RUN_STATUSES,
    RunView,
    implied_graph,
    node_views,
)
from runtally_api.accounting.v1 import accounting_pb2 as ledger
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.spend_pb2 import Waste
from runtally_api.accounting.v1.usage_pb2 import NodeRecord
from runtally_api.executor.v1.executor_pb2 import GetRunRequest, GetRunResponse, Run, RunStatus
from service_kit.errors import NotFound

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub
    from runtally_api.executor.v1.executor_pb2_grpc import ExecutorServiceAsyncStub


class _PageRequest(Protocol):
    page_token: str


class _Page(Protocol):
    next_page_token: str


RequestT = TypeVar("RequestT", bound=_PageRequest)
PageT = TypeVar("PageT", bound=_Page)


async def pages(rpc: Callable[[RequestT], Awaitable[PageT]], request: RequestT) -> list[PageT]:
    """Every page of a list."""
    found = [await rpc(request)]
    while found[-1].next_page_token:
        request.page_token = found[-1].next_page_token
        found.append(await rpc(request))
    return found


async def gather_run(
    executor: ExecutorServiceAsyncStub | None,
    accounting: AccountingServiceAsyncStub,
    run_id: str,
    *,
    large_outputs: bool = True,
) -> RunView:
    """Reads a run of the executor's, or else one that only accounting knows.

    Without `large_outputs`, an output too large to be inline in the snapshot is left empty.
    """
    found = await _executor_run(executor, run_id)
    run = found.run if found else await _recorded_run(accounting, run_id)
    expected = found.expected if found else ()
    try:
        snapshots, call_pages, breakdown = await asyncio.gather(
            pages(
                accounting.GetResumeSnapshot,
                ledger.GetResumeSnapshotRequest(run_id=run.run_id, expected=expected),
            ),
            pages(accounting.ListCalls, ledger.ListCallsRequest(run_id=run.run_id)),
            accounting.GetRunBreakdown(
                ledger.GetRunBreakdownRequest(run_id=run.run_id, expected=expected)
            ),
        )
    except (grpc.RpcError, NotFound) as error:
        if not _is_not_found(error):
            raise
        # The run has not written its first event.
        nothing = NOTHING_SPENT
        snapshots = [ledger.GetResumeSnapshotResponse(usage=nothing, completed_usage=nothing)]
        waste = Waste(failed=nothing, superseded=nothing, repeated=nothing, total=nothing)
        call_pages, breakdown = [], ledger.GetRunBreakdownResponse(waste=waste)
    snapshot = snapshots[0]
    records = [record for page in snapshots for record in page.nodes]
    calls = [call for page in call_pages for call in page.calls]
    graph = found.nodes if found else implied_graph(records)
    nodes = node_views(run, graph, records, breakdown.by_node, snapshot.missing_events)
    if large_outputs:
        for node in nodes.values():
            if node.state == "completed" and node.record.output_bytes:
                node.record.output = await read_output(accounting, run.run_id, node.record)
    return RunView(
        run,
        snapshot.usage,
        snapshot.completed_usage,
        snapshot.missing_events,
        nodes,
        calls,
        breakdown,
    )


async def read_output(
    accounting: AccountingServiceAsyncStub, run_id: str, record: NodeRecord
) -> str:
    if record.output_pruned or not record.output_bytes:
        return record.output
    request = ledger.ReadOutputRequest(
        run_id=run_id, node_id=record.node_id, iteration=record.iteration
    )
    return "".join([part.text async for part in accounting.ReadOutput(request)])


async def gather_events(accounting: AccountingServiceAsyncStub, run_id: str) -> list[Event]:
    """A run's own events in order, without the text of outputs."""
    request = ledger.ListEventsRequest(run_id=run_id, omit_outputs=True)
    try:
        listed = await pages(accounting.ListEvents, request)
    except (grpc.RpcError, NotFound) as error:
        if not _is_not_found(error):
            raise
        return []
    return [stored.event for page in listed for stored in page.events]


def _is_not_found(error: Exception) -> bool:
    if isinstance(error, grpc.aio.AioRpcError):
        return error.code() == grpc.StatusCode.NOT_FOUND
    return isinstance(error, NotFound)


async def _executor_run(
    executor: ExecutorServiceAsyncStub | None, run_id: str
) -> GetRunResponse | None:
    try:
        return await executor.GetRun(GetRunRequest(run_id=run_id)) if executor else None
    except (grpc.RpcError, NotFound) as error:
        if not _is_not_found(error):
            raise
        return None


async def _recorded_run(accounting: AccountingServiceAsyncStub, run_id: str) -> Run:
    events = await gather_events(accounting, run_id)
    if not events:
        raise NotFound(f"no run matches {run_id!r}; `runtally runs` lists them")
    run = Run(run_id=run_id, created_at=events[0].time, updated_at=events[-1].time)
    for event in events:
        if event.invocation > run.invocation:
            run.invocation, run.error = event.invocation, ""
            run.ClearField("status")
        if event.HasField("invocation_started"):
            started = event.invocation_started
            run.workflow = started.workflow or run.workflow
            run.parent_run_id = started.parent_run_id or run.parent_run_id
            run.labels.update(started.labels)
        elif event.invocation_ended.status in RUN_STATUSES.values():
            run.status = RunStatus.Value(f"RUN_STATUS_{event.invocation_ended.status.upper()}")
            run.error = event.invocation_ended.error
    return run
