"""Asks the two services for what a run's view needs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol, TypeVar

from runtally.reports.changes import read_changes
from runtally.reports.run_times import seconds_by_node
from runtally.reports.run_view import (
    NOTHING_SPENT,
    RunView,
    implied_graph,
    node_views,
    recorded_run,
)
from runtally_api.accounting.v1 import accounting_pb2 as ledger
from runtally_api.accounting.v1.events_pb2 import Event, InvocationStarted
from runtally_api.accounting.v1.spend_pb2 import Waste
from runtally_api.accounting.v1.usage_pb2 import NodeRecord
from runtally_api.executor.v1.executor_pb2 import GetRunRequest, GetRunResponse
from service_kit.errors import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied
from service_kit.statuses import rpc_errors

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub
    from runtally_api.executor.v1.executor_pb2_grpc import ExecutorServiceAsyncStub


class _PageRequest(Protocol):
    page_token: str


class _Page(Protocol):
    next_page_token: str


RequestT = TypeVar("RequestT", bound=_PageRequest)
PageT = TypeVar("PageT", bound=_Page)


async def each_page(
    rpc: Callable[[RequestT], Awaitable[PageT]], request: RequestT
) -> AsyncIterator[PageT]:
    """Asks for a page only when the reader wants it."""
    while True:
        page = await rpc(request)
        yield page
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


async def pages(rpc: Callable[[RequestT], Awaitable[PageT]], request: RequestT) -> list[PageT]:
    """Every page of a list."""
    return [page async for page in each_page(rpc, request)]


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
    found, executed = await find_run(executor, accounting, run_id)
    run, expected = found.run, found.expected
    try:
        with rpc_errors():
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
    except NotFound:
        # The run has not written its first event.
        nothing = NOTHING_SPENT
        snapshots = [ledger.GetResumeSnapshotResponse(usage=nothing, completed_usage=nothing)]
        waste = Waste(failed=nothing, superseded=nothing, repeated=nothing, total=nothing)
        call_pages, breakdown = [], ledger.GetRunBreakdownResponse(waste=waste)
    snapshot = snapshots[0]
    records = [record for page in snapshots for record in page.nodes]
    calls = [call for page in call_pages for call in page.calls]
    nodes = node_views(run, found.nodes, records, breakdown.by_node, snapshot.missing_events)
    if large_outputs:
        for node in nodes.values():
            if node.state == "completed" and node.record.output_bytes:
                node.large_output = await read_output(accounting, run.run_id, node.record)
    return RunView(
        run,
        snapshot.usage,
        snapshot.completed_usage,
        snapshot.missing_events,
        nodes,
        calls,
        breakdown,
        executed,
    )


async def gather_results(
    executor: ExecutorServiceAsyncStub | None, accounting: AccountingServiceAsyncStub, view: RunView
) -> None:
    """Add to the view the run's result, and what it changed on its own branch."""
    run = view.run
    if view.status == "completed" and (node := view.nodes.get(run.result_node_id)):
        view.result = await read_output(accounting, run.run_id, node.record)
    if executor and run.branch and view.status not in ("queued", "running"):
        view.changes = await read_changes(executor, run.run_id)


async def gather_for_comparison(
    executor: ExecutorServiceAsyncStub | None, accounting: AccountingServiceAsyncStub, run_id: str
) -> RunView:
    view = await gather_run(executor, accounting, run_id, large_outputs=False)
    await gather_results(executor, accounting, view)
    view.seconds_by_node = seconds_by_node(await gather_events(accounting, view.run.run_id))
    return view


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
    with suppress(NotFound), rpc_errors():
        listed = await pages(accounting.ListEvents, request)
        return [stored.event for page in listed for stored in page.events]
    return []


async def whole_run_id(
    executor: ExecutorServiceAsyncStub | None, accounting: AccountingServiceAsyncStub, run_id: str
) -> str:
    """The id that a prefix or "last" stands for."""
    found, _ = await find_run(executor, accounting, run_id)
    return found.run.run_id


async def find_run(
    executor: ExecutorServiceAsyncStub | None, accounting: AccountingServiceAsyncStub, run_id: str
) -> tuple[GetRunResponse, bool]:
    """A whole id comes first. A prefix means the executor's run, if it has one."""
    if run_id == "last":
        # Accounting does not know who started a run, or from which project.
        if executor is None:
            raise FailedPrecondition(
                "only the executor knows your last run; set RUNTALLY_EXECUTOR, or give a run's id"
            )
        try:
            with rpc_errors():
                return await executor.GetRun(GetRunRequest(run_id=run_id)), True
        except NotFound as error:
            raise NotFound(f"there is no last run: {error}") from None
    found = ambiguous = None
    try:
        with suppress(NotFound, PermissionDenied), rpc_errors():
            found = await executor.GetRun(GetRunRequest(run_id=run_id)) if executor else None
    except InvalidArgument as error:
        ambiguous = error
    if found and found.run.run_id == run_id:
        return found, True
    try:
        events = await gather_events(accounting, run_id)
    except PermissionDenied:
        # The role `spend` may know of a run, but not read its events.
        return GetRunResponse(run=recorded_run(await _recorded(accounting, run_id))), False
    if not events:
        if found:
            return found, True
        if ambiguous:
            raise ambiguous
        events = await gather_events(accounting, (await _recorded(accounting, run_id)).run_id)
    # Only accounting can merge a session's events, or put a token's names on a run.
    ask = events[0].HasField("session_observed") or events[0].HasField("sender")
    run = recorded_run(
        await _recorded(accounting, events[0].run_id) if ask else _as_recorded(events)
    )
    return GetRunResponse(run=run, nodes=implied_graph(events)), False


async def _recorded(accounting: AccountingServiceAsyncStub, prefix: str) -> ledger.RecordedRun:
    """A session's run is found by the session's own id too."""
    for start in (prefix, f"session:{prefix}"):
        request = ledger.ListRecordedRunsRequest(run_id_prefix=start, include_sub_runs=True)
        runs = (await accounting.ListRecordedRuns(request)).runs
        runs_named = [run for run in runs if run.run_id == start] or runs
        if len(runs_named) > 1:
            raise InvalidArgument(f"several runs start with {prefix!r}; give more of the id")
        if runs_named:
            return runs_named[0]
    raise NotFound(f"no run matches {prefix!r}; `runtally runs` lists them")


def _as_recorded(events: Sequence[Event]) -> ledger.RecordedRun:
    starts = (event.invocation_started for event in events if event.HasField("invocation_started"))
    origin, last = next(starts, InvocationStarted()), events[-1]
    run = ledger.RecordedRun(
        run_id=last.run_id,
        workflow=origin.workflow,
        labels=origin.labels,
        project=origin.project,
        user=origin.user,
        parent_run_id=origin.parent_run_id,
        invocation=last.invocation,
        started_at=events[0].time,
        updated_at=last.time,
    )
    for event in events:
        if event.invocation == last.invocation and event.HasField("invocation_ended"):
            run.status, run.error = event.invocation_ended.status, event.invocation_ended.error
    return run
