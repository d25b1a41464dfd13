"""ForkRun: a new run that takes another's results above a node, and its files as of that node."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from executor_service.delivery.ledger import Ledger
from executor_service.graph.model import Budget, Graph
from executor_service.graph.outcomes import Failed, Skipped, Stopped
from executor_service.graph.recovery import Recorded, was_superseded
from executor_service.graph.redoing import nodes_named, with_ancestors, with_followers
from executor_service.launchers.errands import Errands
from executor_service.launchers.folders import RunFolders
from executor_service.launchers.interface import Launcher
from executor_service.lifecycle.run import Fork, Run, Status
from executor_service.rpc.control import RunControl
from executor_service.rpc.new_runs import new_run
from executor_service.store.files import Files
from executor_service.workspaces.changes import marks_of
from executor_service.workspaces.cleaning import removable_folder
from executor_service.workspaces.preparing import Placement
from executor_service.workspaces.snapshots import Mark
from service_kit.callers import Caller
from service_kit.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from service_kit.run_ids import new_run_id


class ForkOptions(NamedTuple):
    """As in ForkRunRequest. `reload` has the files, and the workflow's name among them."""

    from_node: str
    model: str
    budget: Budget
    reload: tuple[Files, str] | None


class Forks:
    def __init__(
        self, control: RunControl, ledger: Ledger, launcher: Launcher, data_dir: Path
    ) -> None:
        self._control = control
        self._ledger = ledger
        self._launcher = launcher
        self._data_dir = data_dir

    async def fork(
        self, original: Run, asked: ForkOptions, caller: Caller
    ) -> tuple[Run, list[str]]:
        if original.parent_id:
            raise FailedPrecondition(f"run {original.id} is a sub-run; fork {original.root_id}")
        if not asked.from_node:
            raise InvalidArgument("name the node that the fork starts from")
        async with self._launcher.open(original) as host:
            return await self._fork(host.errands, original, asked, caller)

    async def _fork(
        self, errands: Errands, original: Run, asked: ForkOptions, caller: Caller
    ) -> tuple[Run, list[str]]:
        node, model, budget, reload = asked
        _, before = await self._control.changed(original, Budget(), None)
        request, (workflow, files) = await self._control.changed(original, budget, reload)
        starts = nodes_named(workflow.graph, node)
        snapshot = await self._ledger.snapshot(original, large_outputs=False)
        records = {name: was for (name, loop), was in snapshot.records.items() if not loop}
        source, folders = original.workspace, RunFolders.of(self._data_dir, original)
        checkout = source.checkout if source else ""
        marks = await errands.read_marks(folders, checkout) if checkout else []
        began = [own[0] for name in starts if (own := marks_of(marks, name))]
        earlier = original.request.fork
        if earlier and checkout and not began and earlier.taken.keys() >= set(starts):
            raise FailedPrecondition(
                f"run {original.id} took node {node} from run {earlier.run_id}; fork that run"
            )
        if snapshot.pruned or (checkout and not began) or not _has_begun(records, starts):
            raise FailedPrecondition(
                f"run {original.id} has no record of how node {node} began: it did not run in "
                "that run, the run took no snapshots, or `prune` or `clean` has removed it"
            )
        start = min(began, key=lambda mark: mark.at, default=None)
        failed = set() if original.status is Status.COMPLETED else _failed_nodes(records)
        taken = _results_to_take(
            before.workflow.graph, workflow.graph, starts, records, marks, start, failed
        )
        again = [name for name in workflow.graph.nodes if name not in taken]
        request = replace(request, redone={}, digest="")
        if model:
            request = replace(
                request, node_models=request.node_models | dict.fromkeys(again, model)
            )
            workflow = (await self._control.load(files, request)).workflow

        run_id = new_run_id()
        assert source
        copy, began_with = folders.beside(run_id), start.snapshot if start else None
        placement = Placement.of(workflow)
        workspace, warnings = await errands.fork(folders, source, began_with, copy, placement)
        moved = {
            str(folders.root): str(copy.root),
            source.checkout or source.directory: workspace.checkout or workspace.directory,
        }
        request = replace(request, fork=Fork(original.id, node, taken, _all_moves(earlier, moved)))
        run = new_run(run_id, caller, workflow, files, request, original)
        try:
            stored = await self._control.create(replace(run, workspace=workspace), files)
        except ResourceExhausted:
            # The queue is full. With no run to name them, `clean` would never find these files.
            if folder := removable_folder(workspace):
                await errands.clean(workspace, folder, force=True, dry_run=False)
            await asyncio.to_thread(copy.remove)
            raise
        assert stored
        return stored, [*(workflow.warnings if reload else ()), *warnings]


def _all_moves(earlier: Fork | None, moved: dict[str, str]) -> dict[str, str]:
    """The conversations that a fork passes on still name the folders of the runs before it."""
    before = earlier.moved if earlier else {}
    moved = moved | {old: moved.get(new, new) for old, new in before.items()}
    return {old: new for old, new in moved.items() if old != new}


def _has_begun(records: Mapping[str, Recorded], names: list[str]) -> bool:
    return any(name in records and not isinstance(records[name].outcome, Skipped) for name in names)


def _is_unfinished(record: Recorded | None) -> bool:
    return record is None or record.was_in_flight or record.note.will_retry


def _failed_nodes(records: Mapping[str, Recorded]) -> set[str]:
    """A fork that took their results could never complete."""
    return {
        name
        for name, record in records.items()
        if isinstance(record.outcome, Failed | Stopped) and not was_superseded(record)
    }


def _results_to_take(
    before: Graph,
    graph: Graph,
    starts: list[str],
    records: Mapping[str, Recorded],
    marks: list[Mark],
    start: Mark | None,
    failed: set[str],
) -> dict[str, int]:
    """The nodes that the fork does not run, each with the invocation of its result."""
    above = with_ancestors(graph, starts) - set(starts)
    edited = {
        name
        for name, node in graph.nodes.items()
        if name not in before.nodes or before.nodes[name].digest != node.digest
    }
    if edited_above := sorted(above & edited):
        raise FailedPrecondition(f"node {edited_above[0]} was edited too; fork from that node")
    again = {*starts, *edited}
    for name in graph.nodes.keys() - above:
        # A node on another branch is taken only if the fork's files hold all that it did.
        own = marks_of(marks, name)
        had_ended = start is None or bool(own and own[-1].at <= start.at)
        changed_nothing = len({(mark.snapshot.tree, mark.snapshot.artifacts) for mark in own}) < 2
        if name in failed or not (had_ended or changed_nothing):
            again.add(name)
    again |= {name for name in graph.nodes if _is_unfinished(records.get(name))}
    while True:
        again = with_followers(graph, again)
        # A check that runs again may pass this time.
        reprieved = {
            name
            for name, node in graph.nodes.items()
            if was_superseded(records.get(name))
            and any(entry.check in again for entry in node.superseded_by)
        }
        if reprieved <= again:
            break
        again |= reprieved
    return {name: records[name].invocation for name in graph.nodes if name not in again}
