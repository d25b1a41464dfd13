"""What the executor asks accounting. It keeps no totals and no outputs of its own."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import grpc
from sqlalchemy import Connection

from executor_service.delivery.events import recorded
from executor_service.delivery.shipper import Shipper
from executor_service.graph.outcomes import Completed
from executor_service.graph.recovery import Recorded, Snapshot
from executor_service.lifecycle.run import Run
from executor_service.store import outbox, runs
from runtally_api.accounting.v1 import accounting_pb2 as api
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.accounting.v1.budgets_pb2 import (
    BatchCheckBudgetRequest,
    BatchCheckBudgetResponse,
    CheckBudgetRequest,
    CheckBudgetResponse,
)
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import Call, ExpectedEvents, NodeRecord
from service_kit.batching import Batcher
from service_kit.channels import rpc_errors
from service_kit.database import Database
from service_kit.errors import NotFound
from service_kit.masking import reveal

T = TypeVar("T")

_ANSWER_SECONDS = 120
_LIVE_ANSWER_SECONDS = 5
_SHRINK_SECONDS = 3600


def expected_of_tree(connection: Connection, run: Run) -> list[ExpectedEvents]:
    return outbox.expected_events(connection, runs.tree(connection, run))


class Ledger:
    def __init__(self, channel: grpc.aio.Channel, database: Database, shipper: Shipper) -> None:
        self._stub = AccountingServiceStub(channel)
        self._database = database
        self._shipper = shipper
        self._final_usage = Batcher(self._usage_of_runs, 64)
        # A check never waits for others to join it, since a call spends meanwhile.
        self._budget_checks = Batcher(self._check_budgets, 64, callers=lambda: 1)

    async def drain(self, run: Run) -> list[ExpectedEvents]:
        """Ship all events of a run and its sub-runs, and return how many there are."""
        await self._shipper.flush()
        await self._shipper.tidy()

        def read(connection: Connection) -> tuple[list[str], list[ExpectedEvents]]:
            tree = runs.tree(connection, run)
            return outbox.runs_waiting(connection, tree), outbox.expected_events(connection, tree)

        unshipped, expected = await self._database.read(read)
        for run_id in unshipped:
            await self._shipper.ship_stored(run_id)
        return expected

    async def snapshot(self, run: Run, large_outputs: bool = True) -> Snapshot:
        """Without `large_outputs`, those that take a read of their own are left empty."""
        request = api.GetResumeSnapshotRequest(run_id=run.id, expected=await self.drain(run))
        page = await _ask(self._stub.GetResumeSnapshot, request)
        snapshot = Snapshot({}, page.missing_events)
        while True:
            for node in page.nodes:
                key = (node.node_id, node.iteration)
                if node.output_pruned or node.earlier.output_pruned:
                    snapshot.pruned.append(key)
                else:
                    snapshot.records[key] = await self._recorded(run.id, node, large_outputs)
            if not page.next_page_token:
                return snapshot
            request.page_token = page.next_page_token
            page = await _ask(self._stub.GetResumeSnapshot, request)

    async def missing_events(self, run: Run) -> int:
        request = api.GetRunUsageRequest(run_id=run.id, expected=await self.drain(run))
        answer: api.GetRunUsageResponse = await _ask(self._stub.GetRunUsage, request)
        return answer.missing_events

    async def next_invocation(self, run: Run) -> int:
        """A number that is free even if our database was restored from an old backup."""
        written = await self._last_written(run) if run.invocation else (0, 0)
        latest = await self._last_event_after(run.id, written)
        if latest is None:
            return run.invocation + 1
        # Asked again, because a former holder may have written more in the meantime.
        is_forgotten = (latest.invocation, latest.sequence) > await self._last_written(run)
        # The last of the events that we have forgotten may never have been shipped. A number that
        # is left out tells accounting that some are missing.
        may_lack_some = is_forgotten and not latest.HasField("invocation_ended")
        return latest.invocation + (2 if may_lack_some else 1)

    async def result_of(self, run: Run) -> Completed | None:
        """That of a completed run, or None if accounting no longer has it."""
        ending = run.ending
        if not ending.result_node:
            return Completed("")
        request = api.ReadOutputRequest(run_id=run.id, node_id=ending.result_node)
        with suppress(NotFound):
            if (output := reveal(await self._output(request))) is not None:
                return Completed(output, ending.result_structured)
        return None

    async def calls(self, run_id: str) -> list[Call]:
        request, calls = api.ListCallsRequest(run_id=run_id), list[Call]()
        with suppress(NotFound):
            while True:
                page: api.ListCallsResponse = await _ask(self._stub.ListCalls, request)
                calls += page.calls
                if not page.next_page_token:
                    break
                request.page_token = page.next_page_token
        return calls

    async def usage_so_far(
        self, run_id: str, expected: Sequence[ExpectedEvents]
    ) -> api.GetRunUsageResponse:
        """For someone who is waiting, so it gives up soon."""
        request = api.GetRunUsageRequest(run_id=run_id, expected=expected)
        return await _ask(self._stub.GetRunUsage, request, _LIVE_ANSWER_SECONDS)

    def final_usage(
        self, run_id: str, expected: Sequence[ExpectedEvents]
    ) -> Awaitable[api.GetRunUsageResponse]:
        return self._final_usage.submit(api.GetRunUsageRequest(run_id=run_id, expected=expected))

    async def events_after(self, run_id: str, after: tuple[int, int]) -> api.ListEventsResponse:
        request = api.ListEventsRequest(
            run_id=run_id, after_invocation=after[0], after_sequence=after[1], omit_outputs=True
        )
        return await _ask(self._stub.ListEvents, request)

    async def check_budget(self, request: CheckBudgetRequest) -> CheckBudgetResponse:
        """Ships what is in the outbox first, so that the answer counts it."""
        await self._shipper.flush()
        if request.call.HasField("reserve_usd"):
            # It may wait for a lock, which must not delay the other checks.
            return await _ask(self._stub.CheckBudget, request)
        # Runs that are answered together go on to share their commits.
        return await self._budget_checks.submit(request)

    async def prune_outputs(self, run_ids: Sequence[str]) -> None:
        await _ask(self._stub.PruneOutputs, api.PruneOutputsRequest(run_ids=run_ids))

    async def shrink(self) -> None:
        await _ask(self._stub.PruneOutputs, api.PruneOutputsRequest(shrink=True), _SHRINK_SECONDS)

    async def _check_budgets(
        self, requests: list[CheckBudgetRequest]
    ) -> Sequence[CheckBudgetResponse]:
        request = BatchCheckBudgetRequest(requests=requests)
        answer: BatchCheckBudgetResponse = await _ask(self._stub.BatchCheckBudget, request)
        return answer.responses

    async def _recorded(
        self, run_id: str, node: NodeRecord, large_outputs: bool, is_earlier: bool = False
    ) -> Recorded:
        output, earlier = node.output, None
        if node.output_bytes and large_outputs:
            request = api.ReadOutputRequest(run_id=run_id, node_id=node.node_id)
            request.iteration, request.earlier = node.iteration, is_earlier
            output = await self._output(request)
        if node.HasField("earlier"):
            earlier = await self._recorded(run_id, node.earlier, large_outputs, is_earlier=True)
        return recorded(node, output, earlier)

    async def _output(self, request: api.ReadOutputRequest) -> str:
        with rpc_errors():
            parts = self._stub.ReadOutput(request, timeout=_ANSWER_SECONDS)
            return "".join([part.text async for part in parts])

    async def _last_written(self, run: Run) -> tuple[int, int]:
        written = await self._database.read(outbox.expected_events, [run.id])
        positions = [(each.invocation, each.last_sequence) for each in written]
        return max([(run.invocation, 0), *positions])

    async def _last_event_after(self, run_id: str, after: tuple[int, int]) -> Event | None:
        last = None
        while events := (await self.events_after(run_id, after)).events:
            last = events[-1].event
            after = (last.invocation, last.sequence)
        return last

    async def _usage_of_runs(
        self, requests: list[api.GetRunUsageRequest]
    ) -> Sequence[api.GetRunUsageResponse]:
        request = api.BatchGetRunUsageRequest(requests=requests)
        answer: api.BatchGetRunUsageResponse = await _ask(self._stub.BatchGetRunUsage, request)
        return answer.responses


async def _ask(
    method: Callable[..., Awaitable[T]], request: Any, seconds: float = _ANSWER_SECONDS
) -> T:
    with rpc_errors():
        return await method(request, timeout=seconds)
