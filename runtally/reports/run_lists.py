"""Adds what accounting knows to the executor's list of runs: other runs, and current costs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from runtally.reports.gather import each_page
from runtally.reports.run_view import recorded_run
from runtally_api.accounting.v1.accounting_pb2 import (
    BatchGetRunUsageRequest,
    ListRecordedRunsRequest,
)
from runtally_api.accounting.v1.usage_pb2 import Totals
from runtally_api.executor.v1.executor_pb2 import RUN_STATUS_RUNNING, GetRunRequest, Run
from service_kit.errors import InvalidArgument, NotFound
from service_kit.statuses import rpc_errors

if TYPE_CHECKING:
    from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceAsyncStub
    from runtally_api.executor.v1.executor_pb2_grpc import ExecutorServiceAsyncStub

_RUNS_IN_A_BATCH = 1000


async def update_totals(
    accounting: AccountingServiceAsyncStub, runs: Sequence[Run]
) -> dict[str, Totals]:
    """Replace the totals that the executor stored, which a repricing since has outdated.

    Returns the totals so far of the runs that are running.
    """
    begun = [r for r in runs if r.metadata.HasField("usage") or r.status == RUN_STATUS_RUNNING]
    so_far = {}
    for start in range(0, len(begun), _RUNS_IN_A_BATCH):
        batch, request = begun[start : start + _RUNS_IN_A_BATCH], BatchGetRunUsageRequest()
        for run in batch:
            # With an event expected, a run that the ledger has lost does not fail the whole batch.
            expected = request.requests.add(run_id=run.run_id).expected
            expected.add(run_id=run.run_id, invocation=1, last_sequence=1)
        answers = (await accounting.BatchGetRunUsage(request)).responses
        for run, current in zip(batch, answers, strict=True):
            if run.status == RUN_STATUS_RUNNING:
                so_far[run.run_id] = current.usage
            else:
                _update(run.metadata.usage, current.usage, current.voided)
                _update(run.metadata.completed_usage, current.completed_usage, current.voided)
    return so_far


def _update(stored: Totals, current: Totals, voided: bool) -> None:
    """Only the stored totals were checked against all the events that the executor had sent."""
    less = (
        current.input_tokens < stored.input_tokens or current.output_tokens < stored.output_tokens
    )
    if less and not voided:
        return
    complete = stored.complete and current.complete
    stored.CopyFrom(current)
    stored.complete, stored.cost_complete = complete, complete and current.cost_complete


async def with_recorded_runs(
    executor: ExecutorServiceAsyncStub | None,
    accounting: AccountingServiceAsyncStub,
    executed: Sequence[Run],
    filters: ListRecordedRunsRequest,
    limit: int,
) -> list[Run]:
    """The newest `limit` of both. `executed` holds the executor's newest, filtered alike."""
    listed = {run.run_id for run in executed}
    oldest = _started(executed[-1]) if len(executed) >= limit else -1
    others: list[Run] = []
    filters.page_size = limit + 1
    listed_pages = each_page(accounting.ListRecordedRuns, filters)
    async for recorded in (run async for page in listed_pages for run in page.runs):
        if len(others) == limit or recorded.started_at.ToNanoseconds() <= oldest:
            break
        if recorded.run_id not in listed and not await _executes(executor, recorded.run_id):
            others.append(recorded_run(recorded))
    return sorted([*executed, *others], key=_started, reverse=True)[:limit]


async def _executes(executor: ExecutorServiceAsyncStub | None, run_id: str) -> bool:
    with suppress(NotFound, InvalidArgument), rpc_errors():
        if executor:
            return (await executor.GetRun(GetRunRequest(run_id=run_id))).run.run_id == run_id
    return False


def _started(run: Run) -> int:
    return run.created_at.ToNanoseconds()
