"""The middle of an invocation: restores its results, prepares its workspace, walks its graph."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from executor_service.delivery.assembly import Delivery
from executor_service.engine.invocation import Invocation
from executor_service.engine.loading import WorkflowCache
from executor_service.engine.restoring import History, report_usage_files
from executor_service.engine.run_store import KeptSessions, RunStore
from executor_service.engine.sub_runs import Drive, Limits, SubRuns
from executor_service.engine.walk import Walk, WalkTools
from executor_service.engine.work import Supervision, WorkRunner
from executor_service.graph.joins import Verdict, verdict_of
from executor_service.graph.model import RunContext, Step, Workflow
from executor_service.graph.outcomes import NOT_STARTED, Cancelled, Completed, Paused
from executor_service.graph.recovery import Snapshot
from executor_service.graph.work_units import WorkUnits
from executor_service.launchers.folders import RunFolders
from executor_service.launchers.interface import Host, Launcher
from executor_service.launchers.run_context import state_key_of
from executor_service.lifecycle.holds import reason_to_hold
from executor_service.processes.stopping import Stoppable
from executor_service.workspaces.losses import check_nothing_lost
from executor_service.workspaces.preparing import Placement
from executor_service.workspaces.snapshots import SnapshotTaker, StoreCalls
from service_kit.errors import RuntallyError

Result = Verdict | Paused | Cancelled


class _Underway(Struct, frozen=True):
    """One invocation, with what its steps share."""

    invocation: Invocation
    limits: Limits
    history: History
    host: Host
    folders: RunFolders
    until_the_end: AsyncExitStack


class Execution:
    def __init__(
        self,
        data_dir: Path,
        launcher: Launcher,
        store: RunStore,
        delivery: Delivery,
        workflows: WorkflowCache,
        supervision: Supervision,
    ) -> None:
        self._data_dir = data_dir
        self._launcher = launcher
        self._store = store
        self._delivery = delivery
        self._workflows = workflows
        self._supervision = supervision
        # By top-level invocation. Its sub-runs share it.
        self._hosts: dict[Invocation, Host] = {}

    async def run(self, invocation: Invocation, limits: Limits, drive: Drive) -> Result:
        folders = RunFolders.of(self._data_dir, invocation.run)
        # One that is cancelled already restores no node.
        needs_outputs = not invocation.nodes.stopped
        read = partial(self._delivery.ledger.snapshot, invocation.run, needs_outputs)
        patiently = self._delivery.accounting.retry_until_available
        history, entered = History(invocation, partial(patiently, read, RuntallyError)), None
        self._supervision.lease.check()
        async with AsyncExitStack() as stack:
            if (host := self._hosts.get(top := invocation.top)) is None:
                host = await stack.enter_async_context(self._launcher.open(top.run, top))
                self._hosts[top] = host
                stack.callback(self._hosts.pop, top)
            if invocation.number > 1:
                await history.load()
                await report_usage_files(invocation, history.snapshot, host.errands, folders)
                if hold := reason_to_hold(invocation.run, top.run, history.snapshot):
                    invocation.hold_nodes(hold)
            if invocation.nodes.stopped:
                return NOT_STARTED
            underway = _Underway(invocation, limits, history, host, folders, stack)
            with Stoppable(invocation.nodes):
                entered = await self._enter(underway)
            if entered is None or invocation.nodes.stopped:
                return NOT_STARTED
            return await self._walk(underway, *entered, drive)

    async def _enter(self, underway: _Underway) -> tuple[Workflow, RunContext]:
        """Load the workflow, get its workspace ready, and take what a fork is given."""
        invocation, store, history = underway.invocation, self._store, underway.history
        load = partial(self._workflows.load, invocation.run.files_digest, invocation.run.request)
        loaded = await self._delivery.storage.retry_until_available(load)
        workflow, files = loaded.workflow, loaded.files.by_path
        await self._prepare_workspace(underway, workflow)
        run, top = invocation.run, invocation.top.run
        sessions = KeptSessions(store, state_key_of(top), workflow.name)
        entering = underway.host.enter(run, top, workflow, files, sessions)
        context = await underway.until_the_end.enter_async_context(entering)
        fork = run.request.fork
        if fork and any((name, "") not in history.snapshot.records for name in fork.taken):
            history.take_from(await store.snapshot_of(fork.run_id), fork)
        return workflow, context

    async def _prepare_workspace(self, underway: _Underway, workflow: Workflow) -> None:
        """Make it or check it, and wait until no other run is changing it."""
        invocation, folders, run = underway.invocation, underway.folders, underway.invocation.run
        if run.workspace is None:
            asked, placement = run.request.workspace, Placement.of(workflow)
            invocation.note_workspace(
                await underway.host.errands.prepare(folders, asked, placement)
            )
            if not await self._store.change(run, replace(run, workspace=invocation.workspace)):
                invocation.yield_to_new_holder()
        if invocation.hold:
            return
        workspace, locks = invocation.workspace, self._data_dir / "locks"
        turn, until = underway.limits.turn, underway.until_the_end
        await turn.take(invocation, workspace, workflow.mutates_checkout, locks, until)
        if invocation.number > 1:
            completed, artifacts = _completed(underway.history.snapshot), folders.artifacts_path
            await asyncio.to_thread(check_nothing_lost, workspace, artifacts, workflow, completed)

    async def _walk(
        self, underway: _Underway, workflow: Workflow, context: RunContext, drive: Drive
    ) -> Result:
        invocation, limits, host = underway.invocation, underway.limits, underway.host
        run, history, store = invocation.run, underway.history, self._store
        snapshots = SnapshotTaker(_store_calls(underway), workflow, run.parent_id is None)
        at_once = run.request.max_parallel or workflow.max_parallel
        units = WorkUnits(workflow.max_work_units, history.snapshot.records.values())
        tools = WalkTools(
            invocation,
            history,
            WorkRunner(
                invocation, self._supervision, limits.budgets, host, snapshots, at_once, units
            ),
            SubRuns(invocation, limits, store, self._workflows, drive),
            store,
            host.errands,
            underway.folders,
            snapshots,
        )
        ended = await Walk(tools, workflow.graph, invocation.nodes, Step(context, {}, {})).run()
        await snapshots.finish()
        if not isinstance(ended, Mapping):
            return ended
        evidence = underway.folders.artifacts_path / "evidence.json"
        is_missing = workflow.evidence_required and not await asyncio.to_thread(evidence.exists)
        return verdict_of(workflow, ended, str(evidence) if is_missing else "")


def _completed(snapshot: Snapshot) -> list[str]:
    records = snapshot.records.items()
    return [node for (node, _), was in records if isinstance(was.outcome, Completed)]


def _store_calls(underway: _Underway) -> StoreCalls | None:
    """None if no snapshots are to be taken."""
    errands, checkout = underway.host.errands, underway.invocation.workspace.checkout
    if underway.invocation.hold or not checkout:
        return None
    where = (underway.folders, checkout)
    return StoreCalls(partial(errands.take_snapshot, *where), partial(errands.add_mark, *where))
