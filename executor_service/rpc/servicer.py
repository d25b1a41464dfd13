"""The RPCs of ExecutorService. Their meaning is described in executor.proto."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from executor_service.delivery.ledger import expected_of_tree
from executor_service.engine.budgets import budget_from
from executor_service.engine.control import RunControl
from executor_service.engine.folders import RunFolders
from executor_service.engine.plant import Plant
from executor_service.engine.transcripts import read_transcripts
from executor_service.rpc import housekeeping, messages
from executor_service.rpc.messages import run_message
from executor_service.rpc.watching import Watching
from executor_service.store import runs
from executor_service.store.run import Run
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.errors import InvalidArgument, NotFound, Unavailable
from service_kit.paging import decode_page_token, fill_page, page_size
from service_kit.service import Role

ROLES = {
    **dict.fromkeys(["GetRun", "ListRuns", "WatchRun", "ReadLogs"], Role.READ),
    **dict.fromkeys(["StartRun", "ResumeRun", "CancelRun", "DecideApproval"], Role.OPERATE),
    **dict.fromkeys(["PruneRuns", "CleanWorkspaces"], Role.OPERATE),
}


class ExecutorServicer:
    def __init__(self, plant: Plant, control: RunControl) -> None:
        self._plant = plant
        self._control = control
        self._watching = Watching(plant, control)

    async def StartRun(self, request: api.StartRunRequest, _: object) -> api.StartRunResponse:
        run, warnings = await self._control.start(
            messages.files_from(request.source),
            messages.request_from(request),
            messages.idempotency_key(request),
        )
        return api.StartRunResponse(run=await self._answer(run, request.wait), warnings=warnings)

    async def ResumeRun(self, request: api.ResumeRunRequest, _: object) -> api.ResumeRunResponse:
        reload = None
        if request.HasField("reload"):
            reload = messages.files_from(request.reload), request.reload.workflow
        budget = budget_from(request.budget)
        run, warnings = await self._control.resume(request.run_id, budget, reload, request.force)
        return api.ResumeRunResponse(run=await self._answer(run, request.wait), warnings=warnings)

    async def CancelRun(self, request: api.CancelRunRequest, _: object) -> api.CancelRunResponse:
        run = await self._control.cancel(request.run_id, request.abandon)
        return api.CancelRunResponse(run=await self._answer(run, request.wait))

    async def DecideApproval(
        self, request: api.DecideApprovalRequest, _: object
    ) -> api.DecideApprovalResponse:
        run = await self._control.decide(request.run_id, request.decision, request.comment)
        return api.DecideApprovalResponse(run=await self._answer(run, request.wait))

    async def GetRun(self, request: api.GetRunRequest, _: object) -> api.GetRunResponse:
        plant, run = self._plant, await self._control.find(request.run_id)
        response = api.GetRunResponse(
            run=run_message(run),
            expected=await plant.database.read(expected_of_tree, run),
            source_workflow=run.request.source_workflow,
            source_directory=run.request.workspace.directory,
        )
        # A run stays readable even if a later version refuses its workflow.
        with suppress(InvalidArgument):
            response.nodes.extend(messages.graph_nodes(await plant.workflows.of_run(run)))
        with suppress(NotFound, Unavailable):
            totals = await plant.ledger.usage_so_far(run.id, response.expected)
            response.usage.CopyFrom(totals.usage)
            response.completed_usage.CopyFrom(totals.completed_usage)
        return response

    async def ListRuns(self, request: api.ListRunsRequest, _: object) -> api.ListRunsResponse:
        if request.status and request.status not in messages.STATUS_FROM_WIRE:
            raise InvalidArgument(f"there is no status {request.status}")
        if "\0" in request.workflow:
            raise InvalidArgument("a workflow's name cannot hold a NUL character")
        parent = await self._control.find(request.parent_run_id) if request.parent_run_id else None
        position = decode_page_token(request.page_token, int)
        size = page_size(request.page_size, default=100, maximum=1000)
        found = await self._plant.database.read(
            runs.newest,
            status=messages.STATUS_FROM_WIRE.get(request.status),
            workflow=request.workflow,
            parent_id=parent.id if parent else None,
            include_sub_runs=request.include_sub_runs,
            before=position[0] if position else None,
            limit=size + 1,
        )
        response = api.ListRunsResponse()
        items = (((number,), run_message(run)) for number, run in found.items())
        response.next_page_token = fill_page(response.runs, items, size)
        return response

    async def WatchRun(
        self, request: api.WatchRunRequest, _: object
    ) -> AsyncIterator[api.WatchRunResponse]:
        run = await self._control.find(request.run_id)
        after = (request.after_invocation, request.after_sequence)
        async for news in self._watching.watch(run, after):
            yield news

    async def ReadLogs(
        self, request: api.ReadLogsRequest, _: object
    ) -> AsyncIterator[api.ReadLogsResponse]:
        run = await self._control.find(request.run_id)
        parts = read_transcripts(RunFolders(self._plant.settings.data_dir, run.id), request.node_id)
        while part := await asyncio.to_thread(next, parts, None):
            yield part

    async def PruneRuns(self, request: api.PruneRunsRequest, _: object) -> api.PruneRunsResponse:
        return await housekeeping.prune_runs(
            self._plant.database, self._plant.ledger, self._plant.settings.data_dir, request
        )

    async def CleanWorkspaces(
        self, request: api.CleanWorkspacesRequest, _: object
    ) -> api.CleanWorkspacesResponse:
        return await housekeeping.clean_workspaces(self._plant.database, request)

    async def _answer(self, run: Run, wait: bool) -> api.Run:
        return run_message(await self._control.settled(run) if wait else run)
