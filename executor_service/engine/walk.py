"""Walks one graph: decides each node when it is ready, runs it, and records how it ended."""

import asyncio
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from executor_service.delivery.events import brief
from executor_service.engine.invocation import Invocation
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.stopping import StopScope
from executor_service.engine.work import NOT_STARTED, failure_from, run_work
from executor_service.graph import recovery
from executor_service.graph.contexts import ChildEnded, ChildRequest, Decision, Step
from executor_service.graph.fingerprints import Fingerprints
from executor_service.graph.joins import is_triggered
from executor_service.graph.model import Control, Graph, Node, Supersede, Workflow
from executor_service.graph.outcomes import (
    Cancelled,
    Completed,
    Ended,
    Failed,
    Gate,
    Outcome,
    Paused,
    Skipped,
    Stopped,
    StopReason,
    failure_of,
)
from executor_service.graph.schedule import Schedule
from service_kit.errors import RuntallyError
from service_kit.logs import get_logger

log = get_logger(__name__)

# Restoring or skipping nodes never waits, so a long run of them has to give other tasks a turn.
_NODES_PER_TURN = 500
_GATE_CHARACTERS = 200_000


class Walk:
    def __init__(
        self,
        invocation: Invocation,
        graph: Graph,
        scope: StopScope,
        outer: Step,
        iteration: str = "",
        salt: str = "",
    ) -> None:
        self._invocation = invocation
        self._graph = graph
        self._scope = scope
        self._iteration = iteration
        self._fingerprints = Fingerprints(salt, invocation.recovery)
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
            return min(self._unfinished, key=_precedence)
        return NOT_STARTED if len(self._outcomes) < len(self._graph.nodes) else self._outcomes

    async def _run_ready(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            await self._follow(tasks)

    async def _follow(self, tasks: asyncio.TaskGroup, node: Node | None = None) -> None:
        """Go down one path in one task, so that a node's end and the next start share a commit."""
        while not self._scope.stopped:
            if node:
                await self._visit(node)
                if next(self._invocation.visits) % _NODES_PER_TURN == 0:
                    await asyncio.sleep(0)
            ready = self._schedule.take_ready()
            if not ready:
                return
            node = ready[0]
            for other in ready[1:]:
                tasks.create_task(self._follow(tasks, other))

    async def _visit(self, node: Node) -> None:
        invocation, record = self._invocation, self._record_of(node)
        fingerprint = self._fingerprints.of(node)
        if record and recovery.still_stands(
            record, node, fingerprint, invocation.recovery, in_loop=bool(self._iteration)
        ):
            assert record.outcome
            self._end(node, record.outcome)
            return
        site = NodeEvents(invocation.journal, node.ledger_id, self._iteration)
        outcome: Outcome
        if refusal := self._reason_not_to_start(node):
            site.record_unstarted(refusal, fingerprint)
            outcome = refusal
        else:
            outcome = await self._run_in_scope(node, site, fingerprint, record)
        if isinstance(outcome, Paused | Cancelled):
            self._unfinished.append(outcome)
            return
        if node.output_type and isinstance(outcome, Completed):
            with suppress(OSError, RuntallyError):  # The format makes this file best effort.
                invocation.folders.write_typed_output(
                    site.node_id, node.output_type, outcome.output
                )
        self._end(node, outcome)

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
        self, node: Node, site: NodeEvents, fingerprint: str, record: recovery.Recorded | None
    ) -> Outcome:
        scope = self._scope
        if node.superseded_by:
            scope = self._node_scopes[node.id] = StopScope(scope)
        try:
            if isinstance(node.action, Control):
                this_round = recovery.round_of(record, self._invocation.number)
                director = _Director(
                    self._invocation, site, self._step, scope, fingerprint, this_round
                )
                return await director.direct(node, node.action)
            outcome = await run_work(self._invocation, node, site, self._step, scope, fingerprint)
            if isinstance(outcome, Paused) and scope.stopped and not self._scope.stopped:
                site.record_unstarted(scope.stopped, fingerprint)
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

    def _record_of(self, node: Node) -> recovery.Recorded | None:
        return self._invocation.records.get((node.ledger_id, self._iteration))


def _precedence(outcome: Paused | Cancelled) -> int:
    if isinstance(outcome, Cancelled):
        return 0
    return 1 if outcome.gate else 3 if outcome is NOT_STARTED else 2


@dataclass(slots=True)
class _Director:
    """Implements `Director` for one Control node."""

    invocation: Invocation
    site: NodeEvents
    step: Step
    scope: StopScope
    fingerprint: str
    round: str

    @property
    def _in_round(self) -> str:
        return f"{self.fingerprint}:{self.round}"

    async def direct(self, node: Node, control: Control) -> Outcome:
        self.site.record_start(node, self._in_round)
        outcome: Outcome
        try:
            outcome = await control.run(self.step, self)
        except Exception as error:
            outcome = failure_from(error)
        if (stop := self.scope.stopped) and not isinstance(outcome, Completed):
            outcome = NOT_STARTED if stop.reason in recovery.INTERRUPTIONS else stop
        if isinstance(outcome, Skipped):
            self.site.record_unstarted(outcome, "")
        elif not isinstance(outcome, Paused | Cancelled):
            round_is_over = isinstance(outcome, Failed) and outcome.exhausted
            self.site.record_end(outcome, self.fingerprint if round_is_over else self._in_round)
        return outcome

    async def run_body(
        self, body: Graph, iteration: int, variables: Mapping[str, object]
    ) -> Mapping[str, Ended] | Paused | Cancelled:
        step = Step(self.step.run, self.step.outcomes, {**self.step.variables, **variables})
        path = f"{self.site.iteration}.{iteration}".lstrip(".")
        return await Walk(self.invocation, body, self.scope, step, path, self._in_round).run()

    def ask(self, message: str, decisions: tuple[str, ...]) -> Decision | Paused:
        site, message = self.site, brief(message, _GATE_CHARACTERS)
        gate = Gate(self.invocation.run.id, site.node_id, site.iteration, message, decisions)
        return self.invocation.take_answer(gate) or Paused(
            f"node {site.node_id} waits for a decision: {message}", gate
        )

    def load_child(self, workflow: str) -> Workflow:
        return self.invocation.load_child(workflow)

    async def run_child(self, request: ChildRequest) -> ChildEnded | Paused:
        invocation = self.invocation
        return await invocation.run_child(invocation, self.site, self.scope, self.round, request)
