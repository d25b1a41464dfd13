"""A run while this executor holds it, and the list of all such runs."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from msgspec.structs import replace

from executor_service.delivery.journal import Journal
from executor_service.delivery.patience import is_set_within
from executor_service.engine.slots import SlotClaim, Slots
from executor_service.graph.joins import Verdict
from executor_service.graph.model import Decision
from executor_service.graph.outcomes import Cancelled, Gate, Paused, PauseKind, Stopped, StopReason
from executor_service.lifecycle.happenings import Finished
from executor_service.lifecycle.run import Run
from executor_service.lifecycle.table import WAS_CANCELLED
from executor_service.processes.stopping import StopScope
from executor_service.workspaces.model import Workspace

_CANCELLED = Stopped(StopReason.CANCELLED, WAS_CANCELLED)
_TAKEN_OVER = Stopped(StopReason.LEASE_LOST, "another executor took the run over")
INTERRUPTED = Paused("its process ended before the run did", PauseKind.INTERRUPTED)


class Invocation:
    """It is in `held` from its creation until `end`."""

    def __init__(
        self,
        run: Run,
        held: HeldRuns,
        slot: SlotClaim,
        parent: Invocation | None = None,
        parents_node: StopScope | None = None,
    ) -> None:
        self.run = run
        self.number = run.invocation
        self.slot = slot
        # Itself first, the top-level run last.
        self.lineage: list[Invocation] = [self, *(parent.lineage if parent else ())]
        # Stopped when this executor lets go of the run.
        self.ownership: StopScope = StopScope(parent.ownership) if parent else StopScope()
        # Stopped whenever the run's nodes must stop.
        self.nodes = StopScope(self.ownership, *([parents_node] if parents_node else []))
        self.journal = held.open_journal(run.id, run.invocation, self.yield_to_new_holder)
        # Why it only records how things stand, and starts no node.
        self.hold: Paused | None = INTERRUPTED if parent and parent.hold else None
        # The ledger has more of it than this invocation's events: earlier ones, or sub-runs'.
        self.has_history = run.invocation > 1
        # The run as it ended, or None if this executor let go of it first.
        self.done: asyncio.Future[Run | None] = asyncio.get_running_loop().create_future()
        # When one of the events that its tree of runs waits for was last signalled.
        self.signalled_at: float | None = None
        self._held = held
        self._parents_node = parents_node
        # Its pod is going away.
        self._is_moving = False
        self._answer = run.resume_state.answer
        self._waits: list[str] = []
        held.add(self)
        if run.cancel_requested:
            self.cancel()

    def of_sub_run(self, child: Run, node: StopScope | None = None) -> Invocation:
        self.has_history = True
        return Invocation(child, self._held, SlotClaim(self._held.slots), self, node)

    @property
    def workspace(self) -> Workspace:
        assert self.run.workspace
        return self.run.workspace

    @property
    def may_start_nodes(self) -> bool:
        return not (self.hold or self._held.draining or self.top._is_moving)

    @property
    def is_winding_down(self) -> bool:
        return self._held.is_handing_over or self.top._is_moving

    @property
    def top(self) -> Invocation:
        return self.lineage[-1]

    @property
    def waiting_for(self) -> str:
        return self._waits[-1] if self._waits else ""

    @contextmanager
    def waiting(self, subject: str) -> Iterator[None]:
        """Tell watchers what the run waits for during this block."""
        self._waits.append(subject)
        try:
            yield
        finally:
            self._waits.remove(subject)

    def note_workspace(self, workspace: Workspace) -> None:
        self.run = replace(self.run, workspace=workspace)

    def note_unmeasured(self, node_id: str) -> None:
        state = replace(self.run.resume_state, unmeasured_node=node_id)
        self.run = replace(self.run, resume_state=state)

    def hold_nodes(self, why: Paused) -> None:
        self.hold = why

    def take_answer(self, gate: Gate) -> Decision | None:
        """An answer is given once, and only to the question that the person saw."""
        answer = self.top._answer
        if answer is None or not answer.gate.asks_the_same_as(gate):
            return None
        self.top._answer = None
        return Decision(answer.decision, answer.comment)

    def cancel(self) -> None:
        self.run = replace(self.run, cancel_requested=True)
        self.nodes.stop(_CANCELLED)

    def hand_over(self, why: Stopped, seconds: float) -> None:
        """Start no more nodes, and stop the others after this long. The run is then queued."""
        self._is_moving = True
        if seconds:
            asyncio.get_running_loop().call_later(seconds, self.ownership.stop, why)
        else:
            self.ownership.stop(why)

    def yield_to_new_holder(self) -> None:
        # Whoever has a sub-run has its ancestors too.
        if not self.done.done():
            self.top.ownership.stop(_TAKEN_OVER)

    def finished_with(self, result: Verdict | Paused | Cancelled, refusal: str) -> Finished:
        stop, with_parent = self.nodes.stopped, self._parents_node and self._parents_node.stopped
        return Finished(result, stop, self.hold, self.is_winding_down, bool(with_parent), refusal)

    def end(self, stored: Run | None) -> None:
        self._held.remove(self)
        self.slot.leave()
        self.nodes.close()
        self.ownership.close()
        self.done.set_result(stored)


class HeldRuns:
    """The invocations that this executor drives, those of sub-runs included."""

    def __init__(
        self,
        slots: Slots,
        open_journal: Callable[[str, int, Callable[[], None]], Journal],
        shares_runs: bool,
    ) -> None:
        self.slots = slots
        self.open_journal = open_journal
        self._shares_runs = shares_runs
        self.by_id: dict[str, Invocation] = {}
        # The executor is shutting down, so no node starts.
        self.draining = False
        # The runs that it could not finish and that no other executor will take, and why.
        self.given_up: dict[str, str] = {}
        self._news: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    @property
    def is_handing_over(self) -> bool:
        return self.draining and self._shares_runs

    def add(self, invocation: Invocation) -> None:
        self.by_id[invocation.run.id] = invocation
        self._announce(invocation.run.id)

    def remove(self, invocation: Invocation) -> None:
        if self.by_id.get(invocation.run.id) is invocation:
            del self.by_id[invocation.run.id]
        self._announce(invocation.run.id)

    def let_go(self, why: Stopped) -> None:
        for invocation in list(self.by_id.values()):
            invocation.ownership.stop(why)

    def stop_nodes(self, why: Stopped) -> None:
        for invocation in list(self.by_id.values()):
            invocation.nodes.stop(why)

    async def await_news(self, run_id: str, seconds: float) -> None:
        """Returns early if an invocation of the run begins or ends here."""
        await is_set_within(self._news.setdefault(run_id, asyncio.Event()), seconds)

    def _announce(self, run_id: str) -> None:
        if news := self._news.pop(run_id, None):
            news.set()
