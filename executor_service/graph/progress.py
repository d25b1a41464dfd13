"""How far one graph has got, and what follows from that for its other nodes."""

from collections import ChainMap
from collections.abc import Collection, Mapping, MutableMapping
from typing import cast

from executor_service.graph.fingerprints import Fingerprints
from executor_service.graph.joins import as_others_see_it, is_triggered, most_urgent
from executor_service.graph.model import Graph, Node, Step, Supersede
from executor_service.graph.outcomes import (
    NOT_STARTED,
    Cancelled,
    Completed,
    Ended,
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


class Progress:
    def __init__(
        self, graph: Graph, outer: Step, fingerprints: Fingerprints, held: Collection[str]
    ) -> None:
        """The nodes in `held` were superseded before, and wait for their checks."""
        self.schedule = Schedule(graph, held)
        self.unfinished: dict[str, Paused | Cancelled] = {}
        self.superseded: dict[str, Stopped] = {}
        self._graph = graph
        self._fingerprints = fingerprints
        self._outcomes: dict[str, Ended] = {}
        visible: Mapping[str, Ended] = self._outcomes
        if outer.outcomes:
            visible = ChainMap(self._outcomes, cast("MutableMapping[str, Ended]", outer.outcomes))
        # What the graph's nodes see.
        self.step = Step(outer.run, visible, outer.variables)
        # By the id of a check, the nodes that it can supersede.
        self._checked: dict[str, list[tuple[str, Supersede]]] = {}
        for node in graph.nodes.values():
            for entry in node.superseded_by:
                self._checked.setdefault(entry.check, []).append((node.id, entry))

    def reason_not_to_start(self, node: Node) -> Skipped | Stopped | None:
        """Raises if the node's condition does."""
        if not is_triggered(node.trigger_rule, node.depends_on, self._outcomes):
            return Skipped(f"its trigger rule, {node.trigger_rule}, was not met")
        if node.when and not node.when(self.step):
            return Skipped("its condition was false")
        return self.superseded.get(node.id)

    def end(self, node: Node, outcome: Outcome) -> dict[str, Stopped]:
        """Returns the nodes that this outcome supersedes, and why."""
        if isinstance(outcome, (Paused, Cancelled)):
            self.unfinished[node.id] = outcome
            return {}
        self._outcomes[node.id] = outcome = as_others_see_it(node, outcome)
        self._fingerprints.end(node, outcome)
        self.schedule.end(node)
        stops = {}
        for name, entry in self._checked.get(node.id, ()):
            if self._supersedes(entry, outcome):
                why = Stopped(StopReason.SUPERSEDED, f"superseded by {node.id}")
                stops[name] = self.superseded.setdefault(name, why)
        return stops

    def result(self) -> Mapping[str, Ended] | Paused | Cancelled:
        """Ask once no node runs."""
        if self.unfinished:
            return most_urgent(list(self.unfinished.values()))
        return NOT_STARTED if len(self._outcomes) < len(self._graph.nodes) else self._outcomes

    def _supersedes(self, entry: Supersede, check: Ended) -> bool:
        failed = failure_of(check) is not None
        try:
            return entry.when(self.step) if entry.when else failed
        except RuntallyError as error:
            # A check that failed has no output for the condition to read.
            if isinstance(check, Completed):
                log.warning("supersede_condition_failed", check=entry.check, error=str(error))
            return failed
