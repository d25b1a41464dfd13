"""What the executor asks accounting. It keeps no totals and no outputs of its own."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
from sqlalchemy import Connection

from executor_service.delivery.batching import Batcher
from executor_service.delivery.events import recorded
from executor_service.delivery.shipper import Shipper
from executor_service.graph.recovery import Recorded
from executor_service.store import outbox, runs
from executor_service.store.run import Run
from runtally_api.accounting.v1 import accounting_pb2 as api
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.accounting.v1.budgets_pb2 import CheckBudgetRequest, CheckBudgetResponse
from runtally_api.accounting.v1.usage_pb2 import ExpectedEvents
from service_kit.channels import rpc_errors
from service_kit.database import Database

T = TypeVar("T")

_ANSWER_SECONDS = 120
_LIVE_ANSWER_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Snapshot:
    # By ledger id and iteration.
    records: dict[tuple[str, str], Recorded]
    missing_events: int = 0


def expected_of_tree(connection: Connection, run: Run) -> list[ExpectedEvents]:
    return outbox.expected_events(connection, runs.tree(connection, run))


class Ledger:
    def __init__(self, channel: grpc.aio.Channel, database: Database, shipper: Shipper) -> None:
        self._stub = AccountingServiceStub(channel)
        self._database = database
        self._shipper = shipper
        self._final_usage = Batcher(self._usage_of_runs, 64)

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

    async def snapshot(self, run: Run) -> Snapshot:
        request = api.GetResumeSnapshotRequest(run_id=run.id, expected=await self.drain(run))
        page = await _ask(self._stub.GetResumeSnapshot, request)
        snapshot = Snapshot({}, page.missing_events)
        while True:
            for node in page.nodes:
                key = (node.node_id, node.iteration)
                output = await self.output(run.id, *key) if node.output_bytes else node.output
                snapshot.records[key] = recorded(node, output)
            if not page.next_page_token:
                return snapshot
            request.page_token = page.next_page_token
            page = await _ask(self._stub.GetResumeSnapshot, request)

    async def output(self, run_id: str, node_id: str, iteration: str = "") -> str:
        request = api.ReadOutputRequest(run_id=run_id, node_id=node_id, iteration=iteration)
        with rpc_errors():
            parts = self._stub.ReadOutput(request, timeout=_ANSWER_SECONDS)
            return "".join([part.text async for part in parts])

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
        return await _ask(self._stub.CheckBudget, request)

    async def prune_outputs(self, run_ids: Sequence[str]) -> None:
        await _ask(self._stub.PruneOutputs, api.PruneOutputsRequest(run_ids=run_ids))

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
