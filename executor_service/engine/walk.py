"""Walks one graph: decides each node when it is ready, runs it, and records how it ended."""

import asyncio
import dataclasses
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import cast

from msgspec.structs import replace

from executor_service.delivery.events import brief
from executor_service.engine.folders import RunFolders
from executor_service.engine.invocation import Invocation
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.stopping import StopScope
from executor_service.engine.sub_runs import SubRuns
from executor_service.engine.work import WorkRunner, failure_from
from executor_service.graph import recovery
from executor_service.graph.fingerprints import Fingerprints, short_hash
from executor_service.graph.joins import is_triggered, most_urgent
from executor_service.graph.model import (
    ChildEnded,
    ChildRequest,
    Control,
    Decision,
    Graph,
    Node,
    Step,
    Supersede,
    Workflow,
)
from executor_service.graph.outcomes import (
    NOT_STARTED,
    Cancelled,
    Completed,
    Ended,
    Failed,
    Gate,
    Outcome,
    Paused,
    PauseKind,
    Skipped,
    Stopped,
    StopReason,
    failure_of,
)
from executor_service.graph.recovery import AttemptNote, Recorded, still_stands
from executor_service.graph.schedule import Schedule
from service_kit.errors import RuntallyError
from service_kit.logs import get_logger
from service_kit.masking import reveal

log = get_logger(__name__)

# Restoring or skipping nodes never waits, so a long run of them has to give other tasks a turn.
_NODES_PER_TURN = 500
_GATE_CHARACTERS = 200_000


@dataclass(frozen=True, slots=True)
class WalkTools:
    """What the walks of one invocation share: that of its graph, and those of loops' bodies."""

    invocation: Invocation
    # What earlier invocations recorded, by ledger id and iteration.
    records: Mapping[tuple[str, str], Recorded]
    work: WorkRunner
    sub_runs: SubRuns
    folders: RunFolders
    visits: Iterator[int] = field(default_factory=lambda: count(1))


class Walk:
    def __init__(
        self,
        tools: WalkTools,
        graph: Graph,
        scope: StopScope,
        outer: Step,
        iteration: str = "",
        salt: str = "",
    ) -> None:
        self._tools = tools
        self._recovery = tools.invocation.run.resume_state.recovery
        self._graph = graph
        self._scope = scope
        self._iteration = iteration
        self._fingerprints = Fingerprints(salt, self._recovery)
        self._outcomes: dict[str, Ended] = {}
        visible: Mapping[str, Ended] = self._outcomes
        if outer.outcomes:
            visible = ChainMap(self._outcomes, cast("MutableMapping[str, Ended]", outer.outcomes))
        self._step = Step(outer.run, visible, outer.variables)
        self._unfinished: list[Paused | Cancelled] = []
        # By the id of a check, the nodes that it can supersede.
        self._checked: dict[str, list[tuple[Node, Supersede]]] = {}
        self._superseded: dict[str, Stopped] = {}
        self._node_scopes: dict[str, StopScope] = {}
        held = []
        for node in graph.nodes.values():
            for entry in node.superseded_by:
                self._checked.setdefault(entry.check, []).append((node, entry))
            if node.superseded_by and recovery.was_superseded(self._record_of(node)):
                held.append(node.id)
        self._schedule = Schedule(graph, held)

    async def run(self) -> Mapping[str, Ended] | Paused | Cancelled:
        await self._run_ready()
        if not self._unfinished:
            self._schedule.release_held()
            await self._run_ready()
        if self._unfinished:
            return most_urgent(self._unfinished)
        return NOT_STARTED if len(self._outcomes) < len(self._graph.nodes) else self._outcomes

    async def _run_ready(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            await self._follow(tasks)

    async def _follow(self, tasks: asyncio.TaskGroup, node: Node | None = None) -> None:
        """Go down one path in one task, so that a node's end and the next start share a commit."""
        while not self._scope.stopped:
            if node:
                await self._visit(node)
                if next(self._tools.visits) % _NODES_PER_TURN == 0:
                    await asyncio.sleep(0)
            ready = self._schedule.take_ready()
            if not ready:
                return
            node = ready[0]
            for other in ready[1:]:
                tasks.create_task(self._follow(tasks, other))

    async def _visit(self, node: Node) -> None:
        record, fingerprint = self._record_of(node), self._fingerprints.of(node)
        if restored := self._standing(record, node, fingerprint):
            self._end(node, restored)
            return
        events = NodeEvents(self._tools.invocation.journal, node.ledger_id, self._iteration)
        outcome: Outcome | None
        if outcome := self._reason_not_to_start(node):
            events.record_unstarted(outcome, AttemptNote(fingerprint))
        elif (earlier := record and record.earlier) and isinstance(
            outcome := self._standing(earlier, node, fingerprint), Completed
        ):
            events.record_restored(node, outcome, earlier.note)
        else:
            outcome = await self._run_in_scope(node, events, fingerprint, record)
        if isinstance(outcome, Paused | Cancelled):
            self._unfinished.append(outcome)
            return
        if node.output_type and isinstance(outcome, Completed):
            write = self._tools.folders.write_typed_output
            with suppress(OSError, RuntallyError):  # The format makes this file best effort.
                await asyncio.to_thread(write, node.ledger_id, node.output_type, outcome.output)
        self._end(node, outcome)

    def _standing(self, record: Recorded | None, node: Node, fingerprint: str) -> Ended | None:
        """The recorded outcome, if it is to be taken instead of running the node."""
        in_loop = bool(self._iteration)
        if not (record and still_stands(record, node, fingerprint, self._recovery, in_loop)):
            return None
        if not isinstance(outcome := record.outcome, Completed):
            return outcome
        # It is stored without its secrets, and is of no use if one of those has changed.
        output = reveal(outcome.output)
        return None if output is None else dataclasses.replace(outcome, output=output)

    def _reason_not_to_start(self, node: Node) -> Skipped | Failed | Stopped | None:
        if not is_triggered(node.trigger_rule, node.depends_on, self._outcomes):
            return Skipped(f"its trigger rule, {node.trigger_rule}, was not met")
        try:
            if node.when and not node.when(self._step):
                return Skipped("its condition was false")
        except Exception as error:
            return failure_from(error)
        return self._superseded.get(node.id)

    async def _run_in_scope(
        self, node: Node, events: NodeEvents, fingerprint: str, record: Recorded | None
    ) -> Outcome:
        tools, scope = self._tools, self._scope
        if node.superseded_by:
            scope = self._node_scopes[node.id] = StopScope(scope)
        try:
            if isinstance(node.action, Control):
                note = AttemptNote(fingerprint, above=self._fingerprints.above(node))
                round_ = recovery.round_to_go_on(record, node, note) or str(events.invocation)
                director = _Director(tools, events, self._step, scope, replace(note, round=round_))
                return await director.direct(node, node.action)
            outcome = await tools.work.run(node, events, self._step, scope, fingerprint)
            if isinstance(outcome, Paused) and scope.stopped and not self._scope.stopped:
                events.record_unstarted(scope.stopped, AttemptNote(fingerprint))
                return scope.stopped
            return outcome
        finally:
            if node.superseded_by:
                self._node_scopes.pop(node.id).close()

    def _end(self, node: Node, outcome: Ended) -> None:
        if isinstance(outcome, Stopped) and self._scope.stopped:
            self._unfinished.append(NOT_STARTED)
            return
        self._outcomes[node.id] = outcome
        self._fingerprints.end(node, outcome)
        for checked, entry in self._checked.get(node.id, ()):
            if self._supersedes(entry, outcome):
                why = Stopped(StopReason.SUPERSEDED, f"superseded by {node.id}")
                self._superseded.setdefault(checked.id, why)
                if scope := self._node_scopes.get(checked.id):
                    scope.stop(why)
        self._schedule.end(node)

    def _supersedes(self, entry: Supersede, check: Ended) -> bool:
        failed = failure_of(check) is not None
        try:
            return entry.when(self._step) if entry.when else failed
        except RuntallyError as error:
            # A check that failed has no output for the condition to read.
            if isinstance(check, Completed):
                log.warning("supersede_condition_failed", check=entry.check, error=str(error))
            return failed

    def _record_of(self, node: Node) -> Recorded | None:
        return self._tools.records.get((node.ledger_id, self._iteration))


@dataclass(frozen=True, slots=True)
class _Director:
    """Implements `Director` for one Control node."""

    tools: WalkTools
    events: NodeEvents
    step: Step
    scope: StopScope
    note: AttemptNote

    @property
    def _in_round(self) -> str:
        return f"{self.note.fingerprint}:{self.note.round}"

    async def direct(self, node: Node, control: Control) -> Outcome:
        self.events.record_start(node, self.note)
        outcome: Outcome
        try:
            outcome = await control.run(self.step, self)
        except Exception as error:
            outcome = failure_from(error)
        if (stop := self.scope.stopped) and not isinstance(outcome, Completed):
            outcome = NOT_STARTED if stop.reason in recovery.INTERRUPTIONS else stop
        if isinstance(outcome, Skipped):
            self.events.record_unstarted(outcome, self.note)
        elif isinstance(outcome, Failed) and outcome.exhausted:
            self.events.record_end(outcome, replace(self.note, round=""))
        elif not isinstance(outcome, Paused | Cancelled):
            self.events.record_end(outcome, self.note)
        return outcome

    async def run_body(
        self, body: Graph, iteration: int, variables: Mapping[str, object]
    ) -> Mapping[str, Ended] | Paused | Cancelled:
        step = Step(self.step.run, self.step.outcomes, {**self.step.variables, **variables})
        path = f"{self.events.iteration}.{iteration}".lstrip(".")
        return await Walk(self.tools, body, self.scope, step, path, self._in_round).run()

    def ask(self, message: str, decisions: tuple[str, ...]) -> Decision | Paused:
        invocation, node_id = self.tools.invocation, self.events.node_id
        message = brief(message, _GATE_CHARACTERS)
        asked = (invocation.run.id, node_id, self.events.iteration, message)
        gate = Gate(*asked, decisions, short_hash(*asked, *decisions, self._in_round)[:12])
        return invocation.take_answer(gate) or Paused(
            f"node {node_id} waits for a decision: {gate.message}", PauseKind.GATE, gate
        )

    async def load_child(self, workflow: str) -> Workflow:
        return await self.tools.sub_runs.load(workflow)

    async def run_child(self, request: ChildRequest) -> ChildEnded | Paused:
        return await self.tools.sub_runs.run(self.events, self.scope, self.note.round, request)
