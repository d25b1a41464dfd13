"""The one place that turns what a node did into events."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from executor_service.delivery.events import leading_chunks, write_end, write_note
from executor_service.delivery.journal import Journal
from executor_service.graph.model import Continuation, Node, Work
from executor_service.graph.outcomes import Completed, Failed, Skipped, Stopped
from executor_service.graph.recovery import AttemptNote
from executor_service.launchers.interface import Spending, Tried
from runtally_api.accounting.v1.events_pb2 import Event, Usage
from service_kit.masking import conceal

_RESPONSES_PER_EVENT = 500
_FREE = Spending([], sent=True)


@dataclass(slots=True)
class NodeEvents:
    """Those of one node, in one iteration of one invocation."""

    journal: Journal
    node_id: str
    iteration: str
    # The number of its latest attempt.
    attempt: int = 0

    @property
    def invocation(self) -> int:
        return self.journal.invocation

    def record_start(self, node: Node, note: AttemptNote, way: Continuation | str = "") -> None:
        """`way` is the work that the attempt goes on with, or why it does not."""
        self.attempt += 1
        event = self._event(self.attempt)
        started = event.node_started
        started.kind = node.kind
        write_note(started, note)
        if not isinstance(node.action, Work):
            started.spends_nothing = True
        elif node.action.provider:
            started.provider, started.model = node.action.provider, node.action.model
        if isinstance(way, Continuation):
            started.continues_session = way.session_id
        self.journal.add(event)
        if way:
            how = f"starting afresh: {way}" if isinstance(way, str) else "continuing its session"
            self.record_usage(self.attempt, (), activity=how)

    def record_usage(
        self,
        attempt: int,
        responses: Sequence[Usage],
        session_id: str = "",
        activity: str = "",
        *,
        of_invocation: int = 0,
    ) -> None:
        for start in range(0, len(responses) or 1, _RESPONSES_PER_EVENT):
            event = self._event(attempt)
            news = event.usage_reported
            news.responses.extend(responses[start : start + _RESPONSES_PER_EVENT])
            news.session_id, news.activity = session_id, activity
            news.attempt_invocation = of_invocation
            self.journal.add(event)

    def record_end(self, outcome: Tried, note: AttemptNote, spending: Spending = _FREE) -> None:
        responses = spending.responses
        if len(responses) > _RESPONSES_PER_EVENT:
            self.record_usage(self.attempt, responses)
            responses = []
        if isinstance(outcome, Completed):
            if (stored := conceal(outcome.output)) is not outcome.output:
                outcome = replace(outcome, output=stored)
            for text in leading_chunks(outcome.output):
                chunk = self._event(self.attempt)
                chunk.output_chunk.text = text
                self.journal.add(chunk)
        event = self._event(self.attempt)
        end = write_end(event, outcome, spending.sent)
        write_note(end, note)
        end.responses.extend(responses)
        if spending.session_id:
            end.session_id = spending.session_id
        end.all_reported = spending.all_reported
        self.journal.add(event)

    def record_unstarted(self, outcome: Failed | Stopped | Skipped, note: AttemptNote) -> None:
        """The node ended without beginning an attempt."""
        self.attempt += 1
        if isinstance(outcome, Skipped):
            event = self._event(self.attempt)
            event.node_skipped.reason = outcome.reason
            self.journal.add(event)
        else:
            self.record_end(outcome, note, Spending([], sent=False))

    def record_restored(self, node: Node, outcome: Tried, note: AttemptNote) -> None:
        """The node takes an earlier result, its own or a forked run's, at no cost."""
        self.attempt += 1
        event = self._event(self.attempt)
        event.node_started.kind, event.node_started.spends_nothing = node.kind, True
        self.journal.add(event)
        self.record_end(outcome, note)

    def _event(self, attempt: int) -> Event:
        return Event(node_id=self.node_id, iteration=self.iteration, attempt=attempt)
