"""Walks one graph: decides each node when it is ready, runs it, and records how it ended."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import count

from msgspec import Struct, field
from msgspec.structs import replace

from executor_service.delivery.events import brief
from executor_service.delivery.patience import is_set_within
from executor_service.engine.invocation import Invocation
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.restoring import History
from executor_service.engine.run_store import RunStore
from executor_service.engine.sub_runs import SubRuns
from executor_service.engine.work import Beginning, WorkRunner
from executor_service.graph import recovery
from executor_service.graph.fingerprints import Fingerprints, short_hash
from executor_service.graph.model import (
    ChildEnded,
    ChildRequest,
    Control,
    Decision,
    Graph,
    Node,
    Question,
    Signal,
    Step,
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
)
from executor_service.graph.progress import Progress
from executor_service.graph.recovery import AttemptNote, Recorded, was_superseded
from executor_service.launchers.attempts import failure_from
from executor_service.launchers.errands import Errands
from executor_service.launchers.folders import RunFolders
from executor_service.processes.stopping import Stoppable, StopScope
from executor_service.workspaces.snapshots import SnapshotTaker
from service_kit.errors import RuntallyError

# Restoring or skipping nodes never waits, so a long run of them has to give other tasks a turn.
_NODES_PER_TURN = 500
_GATE_CHARACTERS = 200_000
_SIGNAL_SECONDS = 0.25


class WalkTools(Struct, frozen=True):
    """What the walks of one invocation share: that of its graph, and those of loops' bodies."""

    invocation: Invocation
    history: History
    work: WorkRunner
    sub_runs: SubRuns
    store: RunStore
    errands: Errands
    folders: RunFolders
    snapshots: SnapshotTaker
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
        self._scope = scope
        self._iteration = iteration
        run, nodes = tools.invocation.run, graph.nodes.values()
        self._fingerprints = Fingerprints(salt, run.resume_state.recovery, run.request.redone)
        held = [n.id for n in nodes if n.superseded_by and was_superseded(self._record_of(n))]
        self._progress = Progress(graph, outer, self._fingerprints, held)
        self._busy_paths = 0
        self._all_idle = asyncio.Event()
        # For each node that waits, the time of the latest signal that it has looked at.
        self._seen_signals: dict[str, float | None] = {}
        # Those of the running nodes that a check can supersede.
        self._node_scopes: dict[str, StopScope] = {}

    async def run(self) -> Mapping[str, Ended] | Paused | Cancelled:
        await self._run_ready()
        if not self._progress.unfinished:
            self._progress.schedule.release_held()
            await self._run_ready()
        return self._progress.result()

    async def _run_ready(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._busy_paths = 1
            await self._follow(tasks)

    async def _follow(self, tasks: asyncio.TaskGroup, node: Node | None = None) -> None:
        """Go down one path in one task, so that a node's end and the next start share a commit."""
        try:
            while not self._scope.stopped:
                if node:
                    outcome = await self._visit(node)
                    if isinstance(outcome, Paused) and await self._comes_due(node, outcome):
                        continue
                    self._end(node, outcome)
                    if next(self._tools.visits) % _NODES_PER_TURN == 0:
                        await asyncio.sleep(0)
                ready = self._progress.schedule.take_ready()
                if not ready:
                    return
                node = ready[0]
                self._busy_paths += len(ready) - 1
                for other in ready[1:]:
                    tasks.create_task(self._follow(tasks, other))
        finally:
            self._count_idle()

    async def _comes_due(self, node: Node, pause: Paused) -> bool:
        """Stay with a node that waits for a time or an event, for as long as others are at work."""
        if not pause.until:
            return False
        top, seen = self._tools.invocation.top, self._seen_signals.get(node.id)
        self._count_idle()
        while pause.until > time.time() and top.signalled_at == seen and self._busy_paths:
            await is_set_within(self._all_idle, min(pause.until - time.time(), _SIGNAL_SECONDS))
        is_due = pause.until <= time.time() or top.signalled_at != seen
        self._busy_paths += 1
        self._all_idle.clear()
        if is_due:
            self._seen_signals[node.id] = top.signalled_at
            await self._tools.history.load()
        return is_due

    def _count_idle(self) -> None:
        self._busy_paths -= 1
        if not self._busy_paths:
            self._all_idle.set()

    async def _visit(self, node: Node) -> Outcome:
        record, fingerprint = self._record_of(node), self._fingerprints.of(node)
        history, in_loop = self._tools.history, bool(self._iteration)
        # A superseded node runs after all if its check has run again, and passed.
        may_stand = node.id in self._progress.superseded or not was_superseded(record)
        if may_stand and record and (kept := history.standing(record, node, fingerprint, in_loop)):
            return kept
        events = history.events_of(node.ledger_id, self._iteration)
        outcome: Outcome | None
        if outcome := self._reason_not_to_start(node):
            events.record_unstarted(outcome, AttemptNote(fingerprint))
        elif outcome := None if record else history.taken.get(node.ledger_id):
            events.record_restored(node, outcome, AttemptNote(fingerprint))
        elif (earlier := record and record.earlier) and isinstance(
            outcome := history.standing(earlier, node, fingerprint, in_loop), Completed | Paused
        ):
            if isinstance(outcome, Completed):
                events.record_restored(node, outcome, earlier.note)
        else:
            outcome = await self._run_in_scope(node, events, fingerprint, record)
        if isinstance(outcome, (Paused, Cancelled)):
            history.note_pause(events)
        elif node.output_type and isinstance(outcome, Completed):
            write, folders = self._tools.errands.write_typed_output, self._tools.folders
            with suppress(OSError, RuntallyError):  # The format makes this file best effort.
                await write(folders, node.ledger_id, node.output_type, outcome.output)
        return outcome

    def _reason_not_to_start(self, node: Node) -> Skipped | Failed | Stopped | None:
        try:
            return self._progress.reason_not_to_start(node)
        except Exception as error:
            return failure_from(error)

    async def _run_in_scope(
        self, node: Node, events: NodeEvents, fingerprint: str, record: Recorded | None
    ) -> Outcome:
        tools, scope, step = self._tools, self._scope, self._progress.step
        if node.superseded_by:
            scope = self._node_scopes[node.id] = StopScope(scope)
        try:
            if isinstance(node.action, Control):
                note = AttemptNote(fingerprint, above=self._fingerprints.above(node))
                begun = recovery.round_to_go_on(record, node, note)
                round_ = begun.round if begun else str(events.invocation)
                note = replace(note, round=round_, since=(begun and begun.since) or time.time())
                await tools.snapshots.before(node, self._iteration, fingerprint)
                with tools.snapshots.during(node, self._iteration, fingerprint):
                    return await _Director(tools, node, events, step, scope, note).direct()
            begin = Beginning(fingerprint, record, partial(self._fingerprints.inputs, node))
            outcome = await tools.work.run(node, events, step, scope, begin)
            if isinstance(outcome, Paused) and scope.stopped and not self._scope.stopped:
                events.record_unstarted(scope.stopped, AttemptNote(fingerprint))
                return scope.stopped
            return outcome
        finally:
            if node.superseded_by:
                self._node_scopes.pop(node.id).close()

    def _end(self, node: Node, outcome: Outcome) -> None:
        if isinstance(outcome, Stopped) and self._scope.stopped:
            outcome = NOT_STARTED
        for name, why in self._progress.end(node, outcome).items():
            if scope := self._node_scopes.get(name):
                scope.stop(why)

    def _record_of(self, node: Node) -> Recorded | None:
        return self._tools.history.snapshot.records.get((node.ledger_id, self._iteration))


class _Director(Struct, frozen=True):
    """Implements `Director` for one Control node."""

    tools: WalkTools
    node: Node
    events: NodeEvents
    step: Step
    scope: StopScope
    note: AttemptNote

    @property
    def _in_round(self) -> str:
        return f"{self.note.fingerprint}:{self.note.round}"

    @property
    def began_at(self) -> float:
        return self.note.since

    @property
    def inputs_text(self) -> str:
        above = (self.step.outcomes[name] for name in self.node.depends_on)
        outputs = (each.output.strip() for each in above if isinstance(each, Completed))
        return "\n\n".join(filter(None, outputs))

    async def direct(self) -> Outcome:
        control = self.node.action
        assert isinstance(control, Control)
        self.events.record_start(self.node, self.note)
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
            runs_stop = self.tools.invocation.nodes.stopped
            self.events.record_end(outcome, recovery.note_at_end(self.note, outcome, runs_stop))
        return outcome

    async def run_body(
        self, body: Graph, iteration: int, variables: Mapping[str, object]
    ) -> Mapping[str, Ended] | Paused | Cancelled:
        step = Step(self.step.run, self.step.outcomes, {**self.step.variables, **variables})
        path = f"{self.events.iteration}.{iteration}".lstrip(".")
        return await Walk(self.tools, body, self.scope, step, path, self._in_round).run()

    async def wait(self, until: float, event: str = "") -> Paused | Signal | None:
        run, node_id = self.tools.invocation.run, self.events.node_id
        # Read first, since a signal may be delivered until the last moment.
        is_over = time.time() >= until
        if event:
            wait = short_hash(run.id, node_id, self.events.iteration, self._in_round)
            with Stoppable(self.scope):
                if signal := await self.tools.store.expect_signal(run.root_id, wait, event, until):
                    return signal
        if is_over and not self.scope.stopped:
            return None
        subject = f"waits for the event {event}" if event else "waits for its time"
        events = (event,) if event else ()
        return Paused(f"node {node_id} {subject}", PauseKind.WAIT, until=until, events=events)

    def ask(self, question: Question) -> Decision | Paused | Failed:
        invocation, node_id = self.tools.invocation, self.events.node_id
        message = brief(question.message, _GATE_CHARACTERS)
        reply = self.inputs_text if question.reply is None else question.reply.strip()
        reply = "" if reply in question.message else brief(reply, _GATE_CHARACTERS)
        asked = (invocation.run.id, node_id, self.events.iteration, message)
        gate_id = short_hash(*asked, reply, *question.decisions, self._in_round)[:12]
        deadline = self.began_at + question.timeout_ms / 1000 if question.timeout_ms else None
        gate = Gate(*asked, question.decisions, gate_id, reply, question.several, deadline)
        if answer := invocation.take_answer(gate):
            return answer
        if deadline and time.time() >= deadline:
            return Failed(f"nobody answered within {question.timeout_ms:.0f} ms", exhausted=True)
        reason = f"node {node_id} waits for a decision: {message}"
        return Paused(reason, PauseKind.GATE, gate, deadline)

    async def load_child(self, workflow: str) -> Workflow:
        return await self.tools.sub_runs.load(workflow)

    async def run_child(self, request: ChildRequest) -> ChildEnded | Paused:
        return await self.tools.sub_runs.run(self.events, self.scope, self.note.round, request)
