"""A run while this executor holds it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from itertools import count
from pathlib import Path

from executor_service.delivery.journal import Journal
from executor_service.delivery.ledger import Snapshot
from executor_service.delivery.run_writer import opening_parcel
from executor_service.engine.budgets import BudgetKeeper
from executor_service.engine.folders import RunFolders
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.plant import Plant
from executor_service.engine.slots import Seat
from executor_service.engine.stopping import StopScope
from executor_service.graph.contexts import ChildEnded, ChildRequest, Decision
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import ProjectSettings, Workflow
from executor_service.graph.outcomes import Completed, Gate, Paused, Stopped, StopReason
from executor_service.graph.recovery import Recorded
from executor_service.store import sessions
from executor_service.store.files import Files
from executor_service.store.run import Run
from executor_service.workspaces.model import Workspace, WorkspaceKind
from service_kit.home import private_dir

RunChild = Callable[
    ["Invocation", NodeEvents, StopScope, str, ChildRequest], Awaitable[ChildEnded | Paused]
]

CANCELLED = Stopped(StopReason.CANCELLED, "the run was cancelled")
_TAKEN_OVER = Stopped(StopReason.LEASE_LOST, "another executor took the run over")


class Invocation:
    # Set by the driver before any node starts.
    workflow: Workflow
    parallel: asyncio.Semaphore

    def __init__(
        self,
        plant: Plant,
        run: Run,
        run_child: RunChild,
        *,
        files: Files | None = None,
        snapshot: Snapshot | None = None,
        parent: Invocation | None = None,
        node_scope: StopScope | None = None,
        seat: Seat | None = None,
        settle_only: bool = False,
    ) -> None:
        self.plant = plant
        self.run = run
        self.number = run.invocation
        self.recovery = run.course.recovery
        self.run_child = run_child
        self.files = files
        self.snapshot = snapshot
        self.records: Mapping[tuple[str, str], Recorded] = {}
        self.parent = parent
        # Itself first, the top-level run last.
        self.lineage: list[Invocation] = [self, *(parent.lineage if parent else ())]
        # Stopped when this executor lets go of the run; `scope`, whenever its nodes must stop.
        self.tenure: StopScope = StopScope(parent.tenure) if parent else StopScope()
        self.scope = StopScope(self.tenure, node_scope) if node_scope else StopScope(self.tenure)
        self.journal = Journal(plant.committer, run.id, run.invocation, self.yield_to_new_holder)
        self.folders = RunFolders(plant.settings.data_dir, run.id)
        self.seat = seat or Seat(plant.slots)
        self.budgets: BudgetKeeper = BudgetKeeper(self)
        # It only records how things stand: no Work node starts.
        self.settle_only: bool = settle_only or bool(parent and parent.settle_only)
        self.cancelled = False
        self.has_children = False
        # Numbers its nodes, of all iterations, as they end.
        self.visits = count(1)
        # Its last write is under way, so the database may already show it as ended.
        self.ending = False
        self.holds_checkout = False
        # Sub-runs that change the directory they share take turns.
        self.children_turn = asyncio.Lock()
        self.waiting_for = ""
        self.result = Completed("")
        self._answer = run.course.answer
        # The run as it ended, or None if this executor let go of it first.
        self.done: asyncio.Future[Run | None] = plant.loop.create_future()
        if run.invocation == 1 or snapshot:
            # Otherwise its first event ships in order, behind what earlier invocations left.
            plant.shipper.push(opening_parcel(run))
        if run.cancel_requested:
            self.cancel()

    @property
    def holding(self) -> bool:
        return self.settle_only or self.plant.draining

    @property
    def place(self) -> Workspace:
        assert self.run.place
        return self.run.place

    def cancel(self) -> None:
        self.cancelled = True
        self.scope.stop(CANCELLED)

    def take_answer(self, gate: Gate) -> Decision | None:
        top = self.lineage[-1]
        answer = top._answer
        if answer is None or _gate_key(answer.gate) != _gate_key(gate):
            return None
        top._answer = None
        return Decision(answer.decision, answer.comment)

    def load_child(self, name: str) -> Workflow:
        assert self.files
        return self.plant.workflows.load_now(self.files, name, self.run.request)

    def close(self) -> None:
        # Cycles keep this object until the collector runs, and restored outputs can be large.
        self.records, self.snapshot = {}, None
        self.budgets.close()
        self.seat.leave()
        self.scope.close()
        self.tenure.close()

    def yield_to_new_holder(self) -> None:
        # Whoever has a sub-run has its ancestors too.
        if not self.done.done():
            self.lineage[-1].tenure.stop(_TAKEN_OVER)


def _gate_key(gate: Gate) -> tuple[str, str, str]:
    return gate.run_id, gate.node_id, gate.iteration


class NodesView:
    """Implements `RunContext`: what nodes may know of their run."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._plant = invocation.plant
        request = invocation.run.request
        self.run_id = invocation.run.id
        self.workflow_name = invocation.workflow.name
        self.message = request.message
        self.inputs: Mapping[str, object] = invocation.workflow.bind_inputs(request.inputs)
        self.settings: ProjectSettings = invocation.workflow.settings
        self.base_branch = invocation.place.base_branch
        self._workspace = invocation.lineage[-1].run.request.workspace

    @cached_property
    def directory(self) -> Path:
        place = self._invocation.place
        path = Path(place.directory)
        return path if place.kind is WorkspaceKind.SHARED else private_dir(path)

    @cached_property
    def import_directory(self) -> Path | None:
        if self._plant.settings.embedded and self._workspace.directory:
            return Path(self._workspace.directory)
        return None

    @property
    def artifacts_dir(self) -> Path:
        return self._invocation.folders.artifacts

    @property
    def log_dir(self) -> Path:
        return self._invocation.folders.logs

    @cached_property
    def state_dir(self) -> Path:
        return private_dir(self._plant.settings.data_dir / "state" / self._project)

    @cached_property
    def files_dir(self) -> Path:
        files = self._invocation.files
        assert files
        return self._invocation.folders.write_files(files.digest, files.by_path)

    async def load_session(self, key: str) -> str:
        return await self._plant.read(sessions.load, self._session_key(key))

    async def keep_session(self, key: str, session_id: str) -> None:
        keep = partial(
            self._plant.database.write, sessions.keep, self._session_key(key), session_id
        )
        await self._plant.storage.retry_until_available(keep)

    @property
    def _project(self) -> str:
        top = self._invocation.lineage[-1].run
        return short_hash(self._workspace.git_url or self._workspace.directory or top.workflow)

    def _session_key(self, key: str) -> str:
        return short_hash(self._project, self.workflow_name, key)
