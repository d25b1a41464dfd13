"""Which nodes of a graph may start, given those that have ended."""

import heapq
from collections import defaultdict
from collections.abc import Collection

from executor_service.graph.model import Graph, Node


class Schedule:
    """Hands out each node once: when what it needs has ended, and no barrier is in its way.

    Nodes in `held` also wait for the checks that may supersede them.
    """

    def __init__(self, graph: Graph, held: Collection[str] = ()) -> None:
        self._nodes = graph.nodes
        self._needs: dict[str, set[str]] = {}
        self._dependants: defaultdict[str, list[Node]] = defaultdict(list)
        self._held = set(held)
        self._ready: list[Node] = []
        self._barriers: list[tuple[int, str]] = []
        self._passed_barriers: set[str] = set()
        self._behind_barrier: list[tuple[int, int, Node]] = []
        self._arrivals = 0
        for node in graph.nodes.values():
            needs = {*node.depends_on, *node.reads}
            if node.id in self._held:
                needs.update(entry.check for entry in node.superseded_by)
            for needed in needs:
                self._dependants[needed].append(node)
            if needs:
                self._needs[node.id] = needs
            else:
                self._ready.append(node)
            if node.barrier:
                heapq.heappush(self._barriers, (node.layer, node.id))

    def end(self, node: Node) -> None:
        if node.barrier:
            self._passed_barriers.add(node.id)
        for dependant in self._dependants.pop(node.id, ()):
            self._drop_need(dependant, node.id)

    def take_ready(self) -> list[Node]:
        ready, self._ready = self._ready, []
        if not self._barriers:
            return ready
        while self._barriers and self._barriers[0][1] in self._passed_barriers:
            heapq.heappop(self._barriers)
        waiting = self._behind_barrier
        for node in ready:
            self._arrivals += 1
            heapq.heappush(waiting, (node.layer, self._arrivals, node))
        ready = []
        while waiting and not (self._barriers and waiting[0][0] > self._barriers[0][0]):
            ready.append(heapq.heappop(waiting)[2])
        return ready

    def release_held(self) -> None:
        """Stop waiting for checks. Needed when a check is itself kept back by a held node."""
        while self._held:
            node = self._nodes[self._held.pop()]
            for entry in node.superseded_by:
                if entry.check not in (*node.depends_on, *node.reads):
                    self._drop_need(node, entry.check)

    def _drop_need(self, node: Node, needed: str) -> None:
        needs = self._needs.get(node.id)
        if needs is not None:
            needs.discard(needed)
            if not needs:
                del self._needs[node.id]
                self._ready.append(node)
