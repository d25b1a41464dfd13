"""AccountingService: each RPC, and the transaction that it runs in."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

from sqlalchemy import Connection

from accounting_service.ledger.names import check_run_id
from accounting_service.prices.source import PriceSource
from accounting_service.rpc import (
    actions,
    audits,
    breakdowns,
    budget_checks,
    calls,
    corrections,
    event_list,
    snapshot,
    spend,
    standing_budgets,
    teams,
    totals,
)
from accounting_service.rpc.intake import Intake
from accounting_service.store import limits
from accounting_service.store.corrections import prune
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1 import actions_pb2, budgets_pb2, spend_pb2
from runtally_api.accounting.v1.usage_pb2 import Call
from service_kit.callers import (
    MAY_EXECUTE,
    MAY_OPERATE,
    MAY_READ_FIGURES,
    MAY_READ_RUNS,
    MAY_RECORD,
    Caller,
    Role,
)
from service_kit.database import Database
from service_kit.errors import FailedPrecondition, InvalidArgument
from service_kit.shrinking import shrink

T = TypeVar("T")

# The role `run` is left out of the lists that cannot be divided by team.
_MAY_READ_ALL_FIGURES = MAY_READ_FIGURES - {Role.RUN}

ROLES = {
    "RecordEvents": MAY_RECORD,
    **dict.fromkeys(["FindLostEvents", "PruneOutputs"], MAY_EXECUTE),
    **dict.fromkeys(["CheckBudget", "BatchCheckBudget"], MAY_EXECUTE),
    **dict.fromkeys(["GetResumeSnapshot", "ReadOutput", "ListEvents"], MAY_READ_RUNS),
    **dict.fromkeys(["GetRunUsage", "BatchGetRunUsage", "GetRunBreakdown"], MAY_READ_FIGURES),
    **dict.fromkeys(["ListCalls", "ListRecordedRuns", "GetSpend"], MAY_READ_FIGURES),
    **dict.fromkeys(["ListBudgets", "ListLimits"], MAY_READ_FIGURES),
    **dict.fromkeys(["ListRepricings", "ListVoidings", "ListActions"], _MAY_READ_ALL_FIGURES),
    **dict.fromkeys(["SetBudget", "DeleteBudget", "Reprice", "VoidRun"], MAY_OPERATE),
    **dict.fromkeys(["VerifyLedger", "RebuildLedger"], MAY_OPERATE),
}

RUNS_PER_PRUNE = 20


class Accounting:
    def __init__(self, database: Database, prices: PriceSource, clock: Callable[[], int]) -> None:
        self._database = database
        self._prices = prices
        self._clock = clock
        self.intake = Intake(database, prices, clock)

    def RecordEvents(
        self, requests: AsyncIterator[pb.RecordEventsRequest], caller: Caller
    ) -> AsyncIterator[pb.RecordEventsResponse]:
        return self.intake.answer(requests, caller)

    async def FindLostEvents(
        self, request: pb.FindLostEventsRequest, _caller: Caller
    ) -> pb.FindLostEventsResponse:
        return await self._database.read(totals.find_lost_events, request.acknowledged)

    async def GetResumeSnapshot(
        self, request: pb.GetResumeSnapshotRequest, caller: Caller
    ) -> pb.GetResumeSnapshotResponse:
        return await self._read_runs(caller, [request.run_id], snapshot.snapshot, request)

    async def ReadOutput(
        self, request: pb.ReadOutputRequest, caller: Caller
    ) -> AsyncIterator[pb.ReadOutputResponse]:
        for part in await self._read_runs(caller, [request.run_id], snapshot.output_parts, request):
            texts = await self._database.read(snapshot.read_parts, [part])
            yield pb.ReadOutputResponse(text=texts[part])

    async def GetRunUsage(
        self, request: pb.GetRunUsageRequest, caller: Caller
    ) -> pb.GetRunUsageResponse:
        return await self._read_runs(
            caller, [request.run_id], totals.run_usage, request.run_id, request.expected
        )

    async def BatchGetRunUsage(
        self, request: pb.BatchGetRunUsageRequest, caller: Caller
    ) -> pb.BatchGetRunUsageResponse:
        run_ids = [each.run_id for each in request.requests[: totals.MAX_BATCH]]
        return await self._read_runs(caller, run_ids, totals.usage_of_runs, request.requests)

    async def GetRunBreakdown(
        self, request: pb.GetRunBreakdownRequest, caller: Caller
    ) -> pb.GetRunBreakdownResponse:
        return await self._read_runs(caller, [request.run_id], breakdowns.run_breakdown, request)

    async def ListCalls(self, request: pb.ListCallsRequest, caller: Caller) -> pb.ListCallsResponse:
        response = await self._read_runs(caller, [request.run_id], calls.list_calls, request)
        _hide_errors(response.calls, caller)
        return response

    async def ListEvents(
        self, request: pb.ListEventsRequest, caller: Caller
    ) -> pb.ListEventsResponse:
        return await self._read_runs(caller, [request.run_id], event_list.list_events, request)

    async def ListRecordedRuns(
        self, request: pb.ListRecordedRunsRequest, caller: Caller
    ) -> pb.ListRecordedRunsResponse:
        response = await self._database.read(totals.list_runs, request, caller.only_team)
        _hide_errors(response.runs, caller)
        return response

    async def GetSpend(
        self, request: spend_pb2.GetSpendRequest, caller: Caller
    ) -> spend_pb2.GetSpendResponse:
        if caller.only_team:
            teams.confine_spend(request, caller.only_team)
        return await self._database.read(spend.get_spend, request, self._clock())

    async def Reprice(
        self, request: spend_pb2.RepriceRequest, caller: Caller
    ) -> spend_pb2.RepriceResponse:
        try:
            prices = self._prices.read_now()
        except InvalidArgument as error:
            raise FailedPrecondition(str(error)) from error
        record = await corrections.reprice(self._database, request, prices, caller, self._clock())
        return spend_pb2.RepriceResponse(repricing=record)

    async def ListRepricings(
        self, request: spend_pb2.ListRepricingsRequest, _caller: Caller
    ) -> spend_pb2.ListRepricingsResponse:
        return await self._database.read(corrections.list_repricings, request)

    async def ListLimits(
        self, _request: spend_pb2.ListLimitsRequest, caller: Caller
    ) -> spend_pb2.ListLimitsResponse:
        found = await self._database.read(limits.newest_first)
        if caller.only_team:
            found = [each for each in found if each.user and each.user == caller.grant.user]
        return spend_pb2.ListLimitsResponse(limits=found)

    async def VoidRun(
        self, request: spend_pb2.VoidRunRequest, caller: Caller
    ) -> spend_pb2.VoidRunResponse:
        record = await self._database.write(corrections.void_run, request, caller, self._clock())
        return spend_pb2.VoidRunResponse(voiding=record)

    async def ListVoidings(
        self, request: spend_pb2.ListVoidingsRequest, _caller: Caller
    ) -> spend_pb2.ListVoidingsResponse:
        return await self._database.read(corrections.list_voidings, request)

    async def VerifyLedger(
        self, _request: spend_pb2.VerifyLedgerRequest, _caller: Caller
    ) -> spend_pb2.VerifyLedgerResponse:
        return spend_pb2.VerifyLedgerResponse(audit=await audits.verify(self._database))

    async def RebuildLedger(
        self, _request: spend_pb2.RebuildLedgerRequest, _caller: Caller
    ) -> spend_pb2.RebuildLedgerResponse:
        audit = await audits.rebuild(self._database, self._clock())
        return spend_pb2.RebuildLedgerResponse(audit=audit)

    async def CheckBudget(
        self, request: budgets_pb2.CheckBudgetRequest, _caller: Caller
    ) -> budgets_pb2.CheckBudgetResponse:
        if budget_checks.reserves(request):
            prices = await self._prices.ready_for([request.call.model])
            return await self._database.write(budget_checks.check, request, prices, self._clock())
        prices = self._prices.current()
        return await self._database.read(budget_checks.check, request, prices, self._clock())

    async def BatchCheckBudget(
        self, request: budgets_pb2.BatchCheckBudgetRequest, _caller: Caller
    ) -> budgets_pb2.BatchCheckBudgetResponse:
        prices, now = self._prices.current(), self._clock()
        return await self._database.read(budget_checks.check_all, request.requests, prices, now)

    async def SetBudget(
        self, request: budgets_pb2.SetBudgetRequest, caller: Caller
    ) -> budgets_pb2.SetBudgetResponse:
        await self._database.write(
            standing_budgets.set_budget, request.budget, caller, self._clock()
        )
        return budgets_pb2.SetBudgetResponse()

    async def DeleteBudget(
        self, request: budgets_pb2.DeleteBudgetRequest, caller: Caller
    ) -> budgets_pb2.DeleteBudgetResponse:
        await self._database.write(standing_budgets.delete_budget, request, caller, self._clock())
        return budgets_pb2.DeleteBudgetResponse()

    async def ListBudgets(
        self, request: budgets_pb2.ListBudgetsRequest, caller: Caller
    ) -> budgets_pb2.ListBudgetsResponse:
        return await self._database.read(
            standing_budgets.list_budgets, request, caller, self._clock()
        )

    async def ListActions(
        self, request: actions_pb2.ListActionsRequest, _caller: Caller
    ) -> actions_pb2.ListActionsResponse:
        return await self._database.read(actions.list_actions, request)

    async def PruneOutputs(
        self, request: pb.PruneOutputsRequest, _caller: Caller
    ) -> pb.PruneOutputsResponse:
        run_ids = sorted({check_run_id(run_id) for run_id in request.run_ids})
        freed_bytes = 0
        for index in range(0, len(run_ids), RUNS_PER_PRUNE):
            some = run_ids[index : index + RUNS_PER_PRUNE]
            freed_bytes += await self._database.write(prune, some)
        if request.shrink:
            await shrink(self._database)
        return pb.PruneOutputsResponse(freed_bytes=freed_bytes)

    async def _read_runs(
        self, caller: Caller, run_ids: list[str], read: Callable[..., T], *arguments: object
    ) -> T:
        """Reads, in the transaction that shows that the caller may see those runs."""

        def checked(connection: Connection) -> T:
            if caller.only_team:
                teams.check_visible(connection, run_ids, caller.only_team)
            return read(connection, *arguments)

        return await self._database.read(checked)


def _hide_errors(items: Iterable[Call | pb.RecordedRun], caller: Caller) -> None:
    """An error may quote a prompt or an output."""
    if caller.grant.role not in MAY_READ_RUNS:
        for item in items:
            item.ClearField("error")
