"""What an invocation takes over from those before it."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from executor_service.engine.invocation import Invocation
from executor_service.engine.node_events import NodeEvents
from executor_service.graph.model import Node
from executor_service.graph.outcomes import Completed, Ended, Failed, Paused, Stopped
from executor_service.graph.recovery import Recorded, Snapshot, still_stands
from executor_service.launchers.errands import Errands
from executor_service.launchers.folders import RunFolders
from executor_service.lifecycle.forking import results_to_take
from executor_service.lifecycle.holds import lost_secret_pause
from executor_service.lifecycle.run import Fork
from executor_service.processes.stopping import Stoppable
from service_kit.masking import reveal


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
        self.taken = results_to_take(fork, original, self.snapshot)

    def standing(
        self, record: Recorded, node: Node, fingerprint: str, in_loop: bool
    ) -> Ended | Paused | None:
        """The recorded outcome, if it is to be taken instead of running the node."""
        run, top = self._invocation.run, self._invocation.top.run
        recovery = run.resume_state.recovery
        if not still_stands(record, node, fingerprint, recovery, in_loop):
            return None
        if not isinstance(outcome := record.outcome, Completed):
            return outcome
        # It is stored without its secrets, and is of no use if one of those has changed.
        if (output := reveal(outcome.output)) is not None:
            return replace(outcome, output=output)
        if top.resume_state.forced or (node.is_script and recovery.resumed_in == run.invocation):
            return None
        return lost_secret_pause(run, node.ledger_id)

    def events_of(self, node_id: str, iteration: str) -> NodeEvents:
        attempts = self._attempts.get((node_id, iteration), 0)
        return NodeEvents(self._invocation.journal, node_id, iteration, attempts)

    def note_pause(self, events: NodeEvents) -> None:
        self._attempts[events.node_id, events.iteration] = events.attempt


async def report_usage_files(
    invocation: Invocation, snapshot: Snapshot, errands: Errands, folders: RunFolders
) -> None:
    """A script or an agent may have written down usage that its executor did not live to read."""
    # Only a Control node has a round, and it leaves nothing behind.
    records = snapshot.records.items()
    in_flight = [(key, was) for key, was in records if was.outcome is None and not was.note.round]
    for key, record in in_flight:
        events = NodeEvents(invocation.journal, *key)
        for left in await errands.read_left_behind(folders, *key, record.invocation):
            events.record_usage(
                left.attempt, left.responses, left.session_id, of_invocation=record.invocation
            )
            if left.session_id:
                snapshot.records[key] = replace(record, session_id=left.session_id)
    if in_flight:
        await invocation.journal.commit()
        await errands.remove_scratch(folders)
