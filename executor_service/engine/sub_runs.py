"""Finds or creates the sub-run that a node asks for, and drives it."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from executor_service.engine.budgets import BudgetKeeper
from executor_service.engine.invocation import Invocation
from executor_service.engine.loading import WorkflowCache
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.run_store import RunStore
from executor_service.engine.turns import DirectoryTurn
from executor_service.graph.model import ChildEnded, ChildRequest, Workflow
from executor_service.graph.outcomes import NOT_STARTED, Completed, Paused, PauseKind
from executor_service.lifecycle.children import check_request, ending_stands, generation, new_child
from executor_service.lifecycle.happenings import Entered
from executor_service.lifecycle.holds import lost_output_pause
from executor_service.lifecycle.run import Run, Status
from executor_service.processes.stopping import Stoppable, StopScope
from executor_service.providers import check_available
from executor_service.store import runs
from service_kit.errors import FailedPrecondition


class Limits(Struct, frozen=True):
    """What holds an invocation's nodes back. A sub-run's are tied to its parent's."""

    budgets: BudgetKeeper
    turn: DirectoryTurn


# Gives the run as it ended, or None if this executor let go of it first, and its result.
Drive = Callable[[Invocation, Limits], Awaitable[tuple[Run | None, Completed]]]


class SubRuns:
    """Those of one invocation."""

    def __init__(
        self,
        parent: Invocation,
        limits: Limits,
        store: RunStore,
        workflows: WorkflowCache,
        drive: Drive,
    ) -> None:
        self._parent = parent
        self._limits = limits
        self._store = store
        self._workflows = workflows
        self._drive = drive

    async def load(self, name: str) -> Workflow:
        run = self._parent.run
        request = replace(run.request, source_workflow=name, node_models={})
        load = partial(self._workflows.load, run.files_digest, request)
        return (await self._store.patiently(load)).workflow

    async def run(
        self, events: NodeEvents, scope: StopScope, round_: str, asked: ChildRequest
    ) -> ChildEnded | Paused:
        parent, workflow = self._parent, await self.load(asked.workflow)
        check_request([above.run for above in parent.lineage], workflow, asked)
        for provider in workflow.providers:
            check_available(provider)
        entered: Run | ChildEnded | Paused = NOT_STARTED
        with parent.slot.waiting_for_others():
            with Stoppable(parent.ownership):
                # The round must be on disk before a child is named after it.
                await parent.journal.commit()
                if not scope.stopped:
                    top, node_id = parent.top.run, events.node_id
                    new = new_child(parent.run, top, node_id, workflow, asked, time.time())
                    identity = (parent.run.id, node_id, events.iteration, round_, asked)
                    generations = partial(generation, new, identity)
                    entered = await self._enter(generations, round_ == str(parent.number))
            if not isinstance(entered, Run):
                return entered
            child = parent.of_sub_run(entered, scope)
            budgets = self._limits.budgets.of_sub_run(child)
            limits = Limits(budgets, DirectoryTurn(self._limits.turn))
            ended, result = await self._drive(child, limits)
        if ended is None or ended.status is Status.PENDING or scope.stopped:
            return NOT_STARTED
        ending = ended.ending
        if ended.status is Status.PAUSED:
            reason = f"in sub-run {ended.id[:8]}, {ending.error}"
            kind = ending.pause or PauseKind.INTERRUPTED
            return Paused(reason, kind, ending.gate, ended.wake_at, ending.events)
        return self._ended(ended, result)

    def _ended(self, child: Run, result: Completed) -> ChildEnded:
        if refusal := child.ending.refusal_from_above:
            # It is not the child's failure, so no join may pass over it.
            self._limits.budgets.refusal_from_above = refusal
            raise FailedPrecondition(refusal)
        return ChildEnded(child.id, child.status, child.ending.error, result)

    async def _enter(
        self, generations: Callable[[int], Run], is_new_round: bool
    ) -> Run | ChildEnded | Paused:
        """The child once claimed, or else how it ended before or why it cannot begin."""
        store, top = self._store, self._parent.top.run
        is_first = is_new_round and self._parent.may_start_nodes
        if is_first and (child := await store.create_sub_run(generations(0), 1)):
            return child
        number = 0
        while await self._was_begun(generations(number + 1)):
            number += 1
        while True:
            new = generations(number)
            entered = Entered(new.request, new.files_digest, top.resume_state)
            child, claimed = await store.read(runs.get, new.id), None
            if child is None:
                if not self._parent.may_start_nodes:
                    return NOT_STARTED
                claimed = await store.create_sub_run(new, await store.next_invocation(new))
            elif ending_stands(child, entered) and await self._is_up_to_date(child):
                if ended := await self._ending_of(child):
                    return ended
                number += 1
            elif child.status is Status.CANCELLED:
                number += 1
            else:
                claimed = await store.claim_sub_run(child, entered)
            if claimed:
                return claimed

    async def _was_begun(self, new: Run) -> bool:
        return bool(await self._store.read(runs.get, new.id)) or not await self._is_up_to_date(new)

    async def _is_up_to_date(self, child: Run) -> bool:
        """False if accounting knows more of it, as after a restore of the executor's database."""
        return await self._store.next_invocation(child) == child.invocation + 1

    async def _ending_of(self, child: Run) -> ChildEnded | Paused | None:
        """None if its result is lost, and a person has agreed to pay for it again."""
        if child.status is not Status.COMPLETED:
            return self._ended(child, Completed(""))
        if result := await self._store.result_of(child):
            return self._ended(child, result)
        is_forced = self._parent.top.run.resume_state.forced
        return None if is_forced else lost_output_pause(child, f"sub-run {child.id}")
