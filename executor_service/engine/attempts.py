"""One try of a Work node, as the journal and the budgets see it. Its host performs it."""

from collections.abc import Callable
from dataclasses import dataclass

from executor_service.engine.node_events import NodeEvents
from executor_service.graph.model import Work
from executor_service.graph.recovery import AttemptNote
from executor_service.launchers.interface import News, Spending, Tried
from executor_service.processes.stopping import Stoppable


@dataclass(slots=True, eq=False)
class LiveAttempt:
    events: NodeEvents
    number: int
    work: Work
    block: Stoppable
    on_usage: Callable[[], None]
    # Set once it has finished.
    spending: Spending = Spending([])  # noqa: RUF009 - it is never changed

    def record(self, news: News) -> None:
        self.events.record_usage(self.number, news.responses, news.session_id, news.activity)
        if news.responses:
            self.on_usage()

    def end(self, outcome: Tried, note: AttemptNote) -> None:
        self.events.record_end(outcome, note, self.spending)
