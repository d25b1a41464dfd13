"""What an invocation takes over from those before it."""

import asyncio
import dataclasses
import shutil
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from executor_service.delivery.ledger import Snapshot
from executor_service.engine.folders import RunFolders
from executor_service.engine.invocation import Invocation
from executor_service.engine.node_events import NodeEvents
from executor_service.engine.stopping import Stoppable
from executor_service.graph.outcomes import Completed, Failed, Paused, PauseKind, Skipped, Stopped
from executor_service.graph.recovery import needs_a_person
from executor_service.lifecycle.run import Fork, Run
from executor_service.processes.usage_file import read_usage_file
from service_kit.errors import FailedPrecondition
from service_kit.masking import reveal

_NODES_NAMED = 5


class History:
    """What has been recorded of a run's nodes, by ledger id and iteration."""

    def __init__(self, invocation: Invocation, read: Callable[[], Awaitable[Snapshot]]) -> None:
        self.snapshot = Snapshot({})
        # In a fork: the results that it takes from the original, by node id.
        self.taken: dict[str, Completed | Failed | Stopped] = {}
        self._invocation = invocation
        self._read = read
        # The attempts that this invocation made of the nodes that paused in it.
        self._attempts: dict[tuple[str, str], int] = {}

    async def load(self) -> None:
        """Needed again before a node that has paused is visited again."""
        with Stoppable(self._invocation.ownership):
            await self._invocation.journal.commit()
            self.snapshot = await self._read()

    def take_from(self, original: Snapshot, fork: Fork) -> None:
        for node_id, invocation in fork.taken.items():
            record = original.records.get((node_id, ""))
            outcome = record.outcome if record else None
            if isinstance(outcome, Skipped) or (node_id, "") in self.snapshot.records:
                continue
            if isinstance(outcome, Completed):
                text = reveal(outcome.output)
                for old, new in fork.moved.items():
                    text = text and text.replace(old, new)
                outcome = None if text is None else dataclasses.replace(outcome, output=text)
            if not (outcome and record and record.invocation == invocation):
                raise FailedPrecondition(f"run {fork.run_id} no longer has the result of {node_id}")
            self.taken[node_id] = outcome

    def events_of(self, node_id: str, iteration: str) -> NodeEvents:
        attempts = self._attempts.get((node_id, iteration), 0)
        return NodeEvents(self._invocation.journal, node_id, iteration, attempts)

    def note_pause(self, events: NodeEvents) -> None:
        self._attempts[events.node_id, events.iteration] = events.attempt


def lost_events_reason(top: Run, missing_events: int) -> str | None:
    """Why a run must not go on unasked. What a person has accepted is kept in the top-level run."""
    if missing_events <= top.resume_state.accepted_missing:
        return None
    return (
        f"accounting lacks {missing_events} of this run's events, as after restoring an old "
        f"backup or with the wrong database; restore them, or {_how_to_force(top)}"
    )


def lost_output_pause(run: Run, what: str) -> Paused:
    reason = f"the output of {what} was pruned or lost; {_how_to_force(run)}"
    return Paused(reason, PauseKind.UNCERTAIN)


def lost_secret_pause(run: Run, node_id: str) -> Paused:
    reason = (
        f"the output of {node_id} holds the value of a secret variable that has changed or is "
        f"unset here; set it and resume, or {_how_to_force(run)}"
    )
    return Paused(reason, PauseKind.UNCERTAIN)


def reason_to_hold(invocation: Invocation, snapshot: Snapshot) -> Paused | None:
    """Why no node may start until a person has said so."""
    run = invocation.run
    if reason := lost_events_reason(invocation.top.run, snapshot.missing_events):
        return Paused(reason, PauseKind.UNCERTAIN)
    if snapshot.pruned and not invocation.top.run.resume_state.forced:
        return lost_output_pause(run, _names(snapshot.pruned))
    recovery = run.resume_state.recovery
    if in_flight := [key for key, was in snapshot.records.items() if needs_a_person(was, recovery)]:
        return Paused(
            "its executor stopped with work in flight, which may have had effects: "
            f"{_names(in_flight)}; {run.command('resume')} goes on with that",
            PauseKind.UNCERTAIN,
        )
    return None


async def report_usage_files(
    invocation: Invocation, snapshot: Snapshot, folders: RunFolders
) -> None:
    """A script or an agent may have written down usage that its executor did not live to read."""
    for (node_id, iteration), record in snapshot.records.items():
        if record.outcome is None:
            events = NodeEvents(invocation.journal, node_id, iteration)
            find = partial(folders.left_behind, node_id, iteration, record.invocation)
            for attempt, path in (await asyncio.to_thread(find, "scratch")).items():
                from executor_service.providers.left_behind import read_left_behind

                session, responses = await asyncio.to_thread(read_left_behind, path)
                if session:
                    events.record_usage(
                        attempt, responses, session, of_invocation=record.invocation
                    )
                    snapshot.records[node_id, iteration] = replace(record, session_id=session)
                    await invocation.journal.commit()
                await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)
            for attempt, path in (await asyncio.to_thread(find, "usage")).items():
                if responses := await read_usage_file(path):
                    events.record_usage(attempt, responses, of_invocation=record.invocation)


def _how_to_force(run: Run) -> str:
    return f"accept paying for the lost nodes again with {run.command('resume', '--force')}"


def _names(nodes: list[tuple[str, str]]) -> str:
    names = [f"{node} (iteration {number})" if number else node for node, number in nodes]
    return ", ".join(names[:_NODES_NAMED]) + ", ..." * (len(names) > _NODES_NAMED)
