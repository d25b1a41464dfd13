"""The RPCs of ExecutorService. Their meaning is described in executor.proto."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

from executor_service.delivery.assembly import Delivery
from executor_service.delivery.ledger import expected_of_tree
from executor_service.engine.budgets import budget_from
from executor_service.engine.invocation import HeldRuns
from executor_service.engine.loading import WorkflowCache
from executor_service.launchers.folders import RunFolders
from executor_service.launchers.interface import Launcher
from executor_service.lifecycle.run import UNDER_WAY, Run
from executor_service.processes.transcripts import TranscriptReader
from executor_service.rpc import action_list, housekeeping, messages, run_files
from executor_service.rpc.control import ResumeOptions, RunControl
from executor_service.rpc.feed import Feed
from executor_service.rpc.forks import ForkOptions, Forks
from executor_service.rpc.messages import run_message
from executor_service.rpc.watching import Watching
from executor_service.store import runs
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.callers import MAY_OPERATE, MAY_READ_RUNS, MAY_STEER, Caller
from service_kit.database import Database
from service_kit.errors import InvalidArgument, NotFound, PermissionDenied, Unavailable
from service_kit.paging import decode_page_token, fill_page, page_size

ROLES = {
    **dict.fromkeys(["GetRun", "ListRuns", "WatchRun", "WatchChanges"], MAY_READ_RUNS),
    **dict.fromkeys(["ReadLogs", "ReadChanges", "ReadArtifacts", "ListActions"], MAY_READ_RUNS),
    **dict.fromkeys(["StartRun", "ResumeRun", "ForkRun", "CancelRun"], MAY_STEER),
    **dict.fromkeys(["DecideApproval", "SignalRun", "WakeRuns", "CleanWorkspaces"], MAY_STEER),
    "PruneRuns": MAY_OPERATE,
}
_FOLLOW_SECONDS = 0.25


class ExecutorServicer:
    def __init__(
        self,
        control: RunControl,
        database: Database,
        delivery: Delivery,
        workflows: WorkflowCache,
        held: HeldRuns,
        launcher: Launcher,
        data_dir: Path,
    ) -> None:
        self._control = control
        self._find = control.find
        self._database = database
        self._ledger = delivery.ledger
        self._workflows = workflows
        self._launcher = launcher
        self._data_dir = data_dir
        self._folders = partial(RunFolders.of, data_dir)
        self._watching = Watching(control, database, delivery, held, launcher)
        self._feed = Feed(database)
        self._forks = Forks(control, delivery.ledger, launcher, data_dir)

    async def StartRun(self, request: api.StartRunRequest, caller: Caller) -> api.StartRunResponse:
        run, warnings = await self._control.start(
            messages.files_from(request.source),
            messages.request_from(request),
            messages.idempotency_key(request, caller),
            caller,
        )
        return api.StartRunResponse(run=await self._answer(run, request.wait), warnings=warnings)

    async def ResumeRun(
        self, request: api.ResumeRunRequest, caller: Caller
    ) -> api.ResumeRunResponse:
        budget, reload = budget_from(request.budget), messages.reload_from(request)
        options = ResumeOptions(
            budget, reload, request.force, request.fresh, request.from_node, request.model
        )
        run = await self._find(request.run_id, caller)
        run, warnings = await self._control.resume(run, options, caller)
        return api.ResumeRunResponse(run=await self._answer(run, request.wait), warnings=warnings)

    async def ForkRun(self, request: api.ForkRunRequest, caller: Caller) -> api.ForkRunResponse:
        budget, reload = budget_from(request.budget), messages.reload_from(request)
        options = ForkOptions(request.from_node, request.model, budget, reload)
        original = await self._find(request.run_id, caller)
        run, warnings = await self._forks.fork(original, options, caller)
        return api.ForkRunResponse(run=await self._answer(run, request.wait), warnings=warnings)

    async def CancelRun(
        self, request: api.CancelRunRequest, caller: Caller
    ) -> api.CancelRunResponse:
        run = await self._find(request.run_id, caller)
        run = await self._control.cancel(run, request.abandon, caller)
        return api.CancelRunResponse(run=await self._answer(run, request.wait))

    async def DecideApproval(
        self, request: api.DecideApprovalRequest, caller: Caller
    ) -> api.DecideApprovalResponse:
        asked = await self._find(request.run_id, caller)
        answer = (request.gate_id, request.decision, request.comment)
        run = await self._control.decide(asked, *answer, caller)
        return api.DecideApprovalResponse(run=await self._answer(run, request.wait))

    async def SignalRun(
        self, request: api.SignalRunRequest, caller: Caller
    ) -> api.SignalRunResponse:
        run = await self._find(request.run_id, caller)
        run = await self._control.signal(run, *messages.signal_from(request), caller)
        return api.SignalRunResponse(run=run_message(run))

    async def WakeRuns(self, request: api.WakeRunsRequest, caller: Caller) -> api.WakeRunsResponse:
        only = await self._find(request.run_id, caller) if request.run_id else None
        woken = await self._control.wake(only, caller.only_team)
        return api.WakeRunsResponse(runs=map(run_message, woken))

    async def GetRun(self, request: api.GetRunRequest, caller: Caller) -> api.GetRunResponse:
        run = await self._find(request.run_id, caller)
        if request.run_only:
            return api.GetRunResponse(run=run_message(run))
        response = api.GetRunResponse(
            run=run_message(run),
            expected=await self._database.read(expected_of_tree, run),
            source_workflow=run.request.source_workflow,
            source_directory=run.request.workspace.directory,
        )
        artifacts = self._folders(run).artifacts_path
        if await asyncio.to_thread(os.path.isdir, artifacts):
            response.run.artifacts_directory = str(artifacts)
        # A run stays readable even if a later version refuses its workflow.
        with suppress(InvalidArgument):
            loaded = await self._workflows.load(run.files_digest, run.request)
            response.nodes.extend(messages.graph_nodes(loaded.workflow))
        with suppress(NotFound, Unavailable):
            totals = await self._ledger.usage_so_far(run.id, response.expected)
            response.usage.CopyFrom(totals.usage)
            response.completed_usage.CopyFrom(totals.completed_usage)
        return response

    async def ListRuns(self, request: api.ListRunsRequest, caller: Caller) -> api.ListRunsResponse:
        if request.status and request.status not in messages.STATUS_FROM_WIRE:
            raise InvalidArgument(f"there is no status {request.status}")
        if "\0" in "".join([request.workflow, request.search, *request.run_ids]):
            raise InvalidArgument(
                "a workflow's name, a search or an id cannot hold a NUL character"
            )
        if len(request.search) > 1000 or len(request.search.split()) > 10:
            raise InvalidArgument("a search may have 10 words and 1,000 characters")
        if len(request.run_ids) > 1000:
            raise InvalidArgument("give at most 1,000 ids")
        if len(request.labels) > 64:
            raise InvalidArgument("give at most 64 labels")
        parent = await self._find(request.parent_run_id, caller) if request.parent_run_id else None
        position = decode_page_token(request.page_token, int)
        size = page_size(request.page_size, default=100, maximum=1000)
        found = await self._database.read(
            runs.newest,
            only_team=caller.only_team,
            status=messages.STATUS_FROM_WIRE.get(request.status),
            workflow=request.workflow,
            parent_id=parent.id if parent else None,
            include_sub_runs=request.include_sub_runs,
            waiting=request.waiting,
            due_at=time.time() if request.due else None,
            labels=dict(request.labels),
            search=request.search,
            run_ids=list(request.run_ids),
            before=position[0] if position else None,
            limit=size + 1,
        )
        response = api.ListRunsResponse()
        items = (((number,), run_message(run)) for number, run in found.items())
        response.next_page_token = fill_page(response.runs, items, size)
        return response

    async def ListActions(
        self, request: api.ListActionsRequest, caller: Caller
    ) -> api.ListActionsResponse:
        run_id = request.run_id and (await self._find(request.run_id, caller)).id
        return await action_list.list_actions(self._database, request, run_id, caller.only_team)

    async def WatchRun(
        self, request: api.WatchRunRequest, caller: Caller
    ) -> AsyncIterator[api.WatchRunResponse]:
        run = await self._find(request.run_id, caller)
        after = (request.after_invocation, request.after_sequence)
        async for news in self._watching.watch(run, after):
            yield news

    def WatchChanges(
        self, _request: api.WatchChangesRequest, caller: Caller
    ) -> AsyncIterator[api.WatchChangesResponse]:
        return self._feed.watch(caller.only_team)

    async def ReadLogs(
        self, request: api.ReadLogsRequest, caller: Caller
    ) -> AsyncIterator[api.ReadLogsResponse]:
        run = await self._find(request.run_id, caller)
        reader = TranscriptReader(self._folders(run).root, request.node_id)
        while True:
            parts = reader.new_parts()
            while part := await asyncio.to_thread(next, parts, None):
                yield part
            goes_on = run.status in UNDER_WAY or (run.wake_at and not run.ending.gate)
            if not (request.follow and goes_on):
                return
            await asyncio.sleep(_FOLLOW_SECONDS)
            run = await self._find(run.id, caller)

    async def ReadChanges(
        self, request: api.ReadChangesRequest, caller: Caller
    ) -> AsyncIterator[api.ReadChangesResponse]:
        run = await self._find(request.run_id, caller)
        top, folders = await self._find(run.root_id, caller), self._folders(run)
        env = await self._workflows.env_of(top)
        parts = run_files.read_changes(run, top, env, self._launcher, folders, request)
        async with aclosing(parts):
            async for part in parts:
                yield part

    async def ReadArtifacts(
        self, request: api.ReadArtifactsRequest, caller: Caller
    ) -> AsyncIterator[api.ReadArtifactsResponse]:
        run = await self._find(request.run_id, caller)
        parts = run_files.read_artifacts(self._folders(run), request)
        while part := await asyncio.to_thread(next, parts, None):
            yield part

    async def PruneRuns(self, request: api.PruneRunsRequest, _: Caller) -> api.PruneRunsResponse:
        return await housekeeping.prune_runs(self._database, self._ledger, self._data_dir, request)

    async def CleanWorkspaces(
        self, request: api.CleanWorkspacesRequest, caller: Caller
    ) -> api.CleanWorkspacesResponse:
        if caller.only_team and not request.run_id:
            raise PermissionDenied("the role run cleans one run at a time; name the run")
        only = await self._find(request.run_id, caller) if request.run_id else None
        return await housekeeping.clean_workspaces(
            self._database, self._launcher, self._data_dir, request, only
        )

    async def _answer(self, run: Run, wait: bool) -> api.Run:
        return run_message(await self._control.settled(run) if wait else run)
