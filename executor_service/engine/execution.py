"""The middle of an invocation: restores its results, prepares its workspace, walks its graph."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial

from msgspec.structs import replace

from executor_service.delivery.assembly import Delivery
from executor_service.engine.folders import RunFolders
from executor_service.engine.invocation import Invocation
from executor_service.engine.loading import Loaded, WorkflowCache
from executor_service.engine.restoring import History, report_usage_files
from executor_service.engine.run_context import LiveRunContext
from executor_service.engine.run_store import RunStore
from executor_service.engine.stopping import Stoppable
from executor_service.engine.sub_runs import Drive, Limits, SubRuns
from executor_service.engine.walk import Walk, WalkTools
from executor_service.engine.work import Supervision, WorkRunner
from executor_service.graph.joins import Verdict, verdict_of
from executor_service.graph.model import Step, Workflow
from executor_service.graph.outcomes import NOT_STARTED, Cancelled, Completed, Paused
from executor_service.graph.recovery import Snapshot
from executor_service.graph.work_units import WorkUnits
from executor_service.lifecycle.holds import reason_to_hold
from executor_service.settings import ExecutorSettings
from executor_service.store import retention
from executor_service.workspaces.losses import check_nothing_lost
from executor_service.workspaces.preparing import prepare
from executor_service.workspaces.snapshots import SnapshotTaker
from executor_service.workspaces.variables import load_variables
from service_kit.errors import RuntallyError
from service_kit.masking import hide_variables


class Execution:
    def __init__(
        self,
        settings: ExecutorSettings,
        store: RunStore,
        delivery: Delivery,
        workflows: WorkflowCache,
        supervision: Supervision,
    ) -> None:
        self._settings = settings
        self._store = store
        self._delivery = delivery
        self._workflows = workflows
        self._supervision = supervision

    async def run(
        self, invocation: Invocation, limits: Limits, drive: Drive
    ) -> Verdict | Paused | Cancelled:
        folders = RunFolders(self._settings.data_dir, invocation.run.id)
        read = partial(self._delivery.ledger.snapshot, invocation.run)
        patiently = self._delivery.accounting.retry_until_available
        history, loaded = History(invocation, partial(patiently, read, RuntallyError)), None
        self._supervision.lease.check()
        if invocation.number > 1:
            await history.load()
            await report_usage_files(invocation, history.snapshot, folders)
            if hold := reason_to_hold(invocation.run, invocation.top.run, history.snapshot):
                invocation.hold_nodes(hold)
        if invocation.nodes.stopped:
            return NOT_STARTED
        async with AsyncExitStack() as until_the_end:
            with Stoppable(invocation.nodes):
                loaded = await self._prepare_workspace(invocation, limits, until_the_end)
            if loaded is None or invocation.nodes.stopped:
                return NOT_STARTED
            return await self._walk(invocation, loaded, history, folders, limits, drive)

    async def _walk(
        self,
        invocation: Invocation,
        loaded: Loaded,
        history: History,
        folders: RunFolders,
        limits: Limits,
        drive: Drive,
    ) -> Verdict | Paused | Cancelled:
        run, top, workflow, store = invocation.run, invocation.top, loaded.workflow, self._store
        if invocation.number > 1 and not invocation.hold:
            await asyncio.to_thread(_check_folders, invocation, workflow, history.snapshot, folders)
        variables = await load_variables(top.run.request.workspace)
        hide_variables({**variables, **workflow.settings.env})
        fork = run.request.fork
        if fork and any((name, "") not in history.snapshot.records for name in fork.taken):
            with Stoppable(invocation.nodes):
                history.take_from(await store.snapshot_of(fork.run_id), fork)
        store_of_trees = None if invocation.hold else folders.snapshots(run.workspace)
        snapshots = SnapshotTaker(store_of_trees, workflow, is_top_level=run.parent_id is None)
        context = LiveRunContext(run, top.run, *loaded, folders, store, variables, self._settings)
        at_once = run.request.max_parallel or workflow.max_parallel
        units = WorkUnits(workflow.max_work_units, history.snapshot.records.values())
        tools = WalkTools(
            invocation,
            history,
            WorkRunner(
                invocation, self._supervision, limits.budgets, context, snapshots, at_once, units
            ),
            SubRuns(invocation, limits, store, self._workflows, drive),
            store,
            folders,
            snapshots,
        )
        ended = await Walk(tools, workflow.graph, invocation.nodes, Step(context, {}, {})).run()
        await snapshots.finish()
        if not isinstance(ended, Mapping):
            return ended
        evidence = folders.artifacts_path / "evidence.json"
        is_missing = workflow.evidence_required and not await asyncio.to_thread(evidence.exists)
        return verdict_of(workflow, ended, str(evidence) if is_missing else "")

    async def _prepare_workspace(
        self, invocation: Invocation, limits: Limits, until: AsyncExitStack
    ) -> Loaded:
        """Load the workflow, make its workspace, and wait until no other run is changing that."""
        run, data_dir = invocation.run, self._settings.data_dir
        load = partial(self._workflows.load, run.files_digest, run.request)
        loaded = await self._delivery.storage.retry_until_available(load)
        workflow = loaded.workflow
        if run.workspace is None:
            is_over = partial(_is_over, self._store)
            workspace = await prepare(data_dir, run.id, run.request.workspace, workflow, is_over)
            invocation.note_workspace(workspace)
            if not await self._store.change(run, replace(run, workspace=workspace)):
                invocation.yield_to_new_holder()
        if not invocation.hold:
            workspace, locks = invocation.workspace, data_dir / "locks"
            await limits.turn.take(invocation, workspace, workflow.mutates_checkout, locks, until)
        return loaded


def _check_folders(
    invocation: Invocation, workflow: Workflow, snapshot: Snapshot, folders: RunFolders
) -> None:
    records = snapshot.records.items()
    completed = [node for (node, _), was in records if isinstance(was.outcome, Completed)]
    check_nothing_lost(invocation.workspace, folders.artifacts_path, workflow, completed)


async def _is_over(store: RunStore, run_id: str) -> bool:
    return await store.read(retention.is_over, run_id)
