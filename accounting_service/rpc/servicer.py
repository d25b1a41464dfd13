"""AccountingService: each RPC, and the transaction that it runs in."""

from collections.abc import AsyncIterator, Callable

from accounting_service.ledger.names import check_run_id
from accounting_service.prices.source import PriceSource
from accounting_service.rpc import (
    audits,
    breakdowns,
    budgets,
    calls,
    corrections,
    event_list,
    snapshot,
    spend,
    totals,
)
from accounting_service.rpc.intake import Intake
from accounting_service.store import limits
from accounting_service.store.corrections import prune
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1 import budgets_pb2, spend_pb2
from service_kit.callers import MAY_EXECUTE, MAY_OPERATE, Role
from service_kit.database import Database
from service_kit.errors import FailedPrecondition, InvalidArgument

ROLES = {
    "RecordEvents": MAY_EXECUTE,
    "FindLostEvents": MAY_EXECUTE,
    "GetResumeSnapshot": MAY_EXECUTE | {Role.READ},
    "ReadOutput": MAY_EXECUTE | {Role.READ},
    "GetRunUsage": MAY_EXECUTE | {Role.READ},
    "BatchGetRunUsage": MAY_EXECUTE | {Role.READ},
    "GetRunBreakdown": MAY_EXECUTE | {Role.READ},
    "ListCalls": MAY_EXECUTE | {Role.READ},
    "ListEvents": MAY_EXECUTE | {Role.READ},
    "ListRecordedRuns": MAY_EXECUTE | {Role.READ},
    "GetSpend": MAY_EXECUTE | {Role.READ},
    "Reprice": MAY_OPERATE,
    "ListRepricings": MAY_EXECUTE | {Role.READ},
    "ListLimits": MAY_EXECUTE | {Role.READ},
    "VoidRun": MAY_OPERATE,
    "ListVoidings": MAY_EXECUTE | {Role.READ},
    "VerifyLedger": MAY_OPERATE,
    "RebuildLedger": MAY_OPERATE,
    "CheckBudget": MAY_EXECUTE,
    "SetBudget": MAY_OPERATE,
    "DeleteBudget": MAY_OPERATE,
    "ListBudgets": MAY_EXECUTE | {Role.READ},
    "PruneOutputs": MAY_EXECUTE,
}

RUNS_PER_PRUNE = 20


class Accounting:
    def __init__(self, database: Database, prices: PriceSource, clock: Callable[[], int]) -> None:
        self._database = database
        self._prices = prices
        self._clock = clock
        self.intake = Intake(database, prices, clock)

    def RecordEvents(
        self, requests: AsyncIterator[pb.RecordEventsRequest], _context: object
    ) -> AsyncIterator[pb.RecordEventsResponse]:
        return self.intake.answer(requests)

    async def FindLostEvents(
        self, request: pb.FindLostEventsRequest, _context: object
    ) -> pb.FindLostEventsResponse:
        return await self._database.read(totals.find_lost_events, request.acknowledged)

    async def GetResumeSnapshot(
        self, request: pb.GetResumeSnapshotRequest, _context: object
    ) -> pb.GetResumeSnapshotResponse:
        return await self._database.read(snapshot.snapshot, request)

    async def ReadOutput(
        self, request: pb.ReadOutputRequest, _context: object
    ) -> AsyncIterator[pb.ReadOutputResponse]:
        for part in await self._database.read(snapshot.output_parts, request):
            texts = await self._database.read(snapshot.read_parts, [part])
            yield pb.ReadOutputResponse(text=texts[part])

    async def GetRunUsage(
        self, request: pb.GetRunUsageRequest, _context: object
    ) -> pb.GetRunUsageResponse:
        return await self._database.read(totals.run_usage, request.run_id, request.expected)

    async def BatchGetRunUsage(
        self, request: pb.BatchGetRunUsageRequest, _context: object
    ) -> pb.BatchGetRunUsageResponse:
        return await self._database.read(totals.usage_of_runs, request.requests)

    async def GetRunBreakdown(
        self, request: pb.GetRunBreakdownRequest, _context: object
    ) -> pb.GetRunBreakdownResponse:
        return await self._database.read(breakdowns.run_breakdown, request)

    async def ListCalls(
        self, request: pb.ListCallsRequest, _context: object
    ) -> pb.ListCallsResponse:
        return await self._database.read(calls.list_calls, request)

    async def ListEvents(
        self, request: pb.ListEventsRequest, _context: object
    ) -> pb.ListEventsResponse:
        return await self._database.read(event_list.list_events, request)

    async def ListRecordedRuns(
        self, request: pb.ListRecordedRunsRequest, _context: object
    ) -> pb.ListRecordedRunsResponse:
        return await self._database.read(totals.list_runs, request)

    async def GetSpend(
        self, request: spend_pb2.GetSpendRequest, _context: object
    ) -> spend_pb2.GetSpendResponse:
        return await self._database.read(spend.get_spend, request, self._clock())

    async def Reprice(
        self, request: spend_pb2.RepriceRequest, _context: object
    ) -> spend_pb2.RepriceResponse:
        try:
            prices = self._prices.read_now()
        except InvalidArgument as error:
            raise FailedPrecondition(str(error)) from error
        record = await corrections.reprice(self._database, request, prices, self._clock())
        return spend_pb2.RepriceResponse(repricing=record)

    async def ListRepricings(
        self, request: spend_pb2.ListRepricingsRequest, _context: object
    ) -> spend_pb2.ListRepricingsResponse:
        return await self._database.read(corrections.list_repricings, request)

    async def ListLimits(
        self, _request: spend_pb2.ListLimitsRequest, _context: object
    ) -> spend_pb2.ListLimitsResponse:
        return spend_pb2.ListLimitsResponse(limits=await self._database.read(limits.newest_first))

    async def VoidRun(
        self, request: spend_pb2.VoidRunRequest, _context: object
    ) -> spend_pb2.VoidRunResponse:
        record = await self._database.write(corrections.void_run, request, self._clock())
        return spend_pb2.VoidRunResponse(voiding=record)

    async def ListVoidings(
        self, request: spend_pb2.ListVoidingsRequest, _context: object
    ) -> spend_pb2.ListVoidingsResponse:
        return await self._database.read(corrections.list_voidings, request)

    async def VerifyLedger(
        self, _request: spend_pb2.VerifyLedgerRequest, _context: object
    ) -> spend_pb2.VerifyLedgerResponse:
        return spend_pb2.VerifyLedgerResponse(audit=await audits.verify(self._database))

    async def RebuildLedger(
        self, _request: spend_pb2.RebuildLedgerRequest, _context: object
    ) -> spend_pb2.RebuildLedgerResponse:
        audit = await audits.rebuild(self._database, self._clock())
        return spend_pb2.RebuildLedgerResponse(audit=audit)

    async def CheckBudget(
        self, request: budgets_pb2.CheckBudgetRequest, _context: object
    ) -> budgets_pb2.CheckBudgetResponse:
        transact = self._database.write if budgets.reserves(request) else self._database.read
        return await transact(budgets.check, request, self._prices.current(), self._clock())

    async def SetBudget(
        self, request: budgets_pb2.SetBudgetRequest, _context: object
    ) -> budgets_pb2.SetBudgetResponse:
        await self._database.write(budgets.set_budget, request.budget)
        return budgets_pb2.SetBudgetResponse()

    async def DeleteBudget(
        self, request: budgets_pb2.DeleteBudgetRequest, _context: object
    ) -> budgets_pb2.DeleteBudgetResponse:
        await self._database.write(budgets.delete_budget, request)
        return budgets_pb2.DeleteBudgetResponse()

    async def ListBudgets(
        self, request: budgets_pb2.ListBudgetsRequest, _context: object
    ) -> budgets_pb2.ListBudgetsResponse:
        return await self._database.read(budgets.list_budgets, request, self._clock())

    async def PruneOutputs(
        self, request: pb.PruneOutputsRequest, _context: object
    ) -> pb.PruneOutputsResponse:
        run_ids = sorted({check_run_id(run_id) for run_id in request.run_ids})
        freed_bytes = 0
        for index in range(0, len(run_ids), RUNS_PER_PRUNE):
            some = run_ids[index : index + RUNS_PER_PRUNE]
            freed_bytes += await self._database.write(prune, some)
        return pb.PruneOutputsResponse(freed_bytes=freed_bytes)
