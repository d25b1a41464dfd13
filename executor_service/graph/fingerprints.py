"""Fingerprints tell whether a node's recorded result still applies."""

from collections.abc import Mapping
from hashlib import blake2b

from executor_service.graph.model import Node
from executor_service.graph.outcomes import Completed, Ended, Failed, failure_of
from executor_service.graph.recovery import Recovery


def short_hash(*parts: str) -> str:
    return blake2b("\0".join(parts).encode(errors="replace"), digest_size=12).hexdigest()


class Fingerprints:
    """A node's fingerprint covers the definitions of all nodes above it, but only the results of
    those that it depends on or reads. So an edit runs everything below it again, while a node
    that runs again with the same output leaves its dependants alone. A gate's result covers what it
    asked about, so that what follows an approval of something new runs again.
    """

    def __init__(self, salt: str, recovery: Recovery, redone: Mapping[str, int]) -> None:
        self._redone = redone
        self._recovery = recovery
        self._salt = salt
        self._lineage: dict[str, str] = {}
        self._results: dict[str, str] = {}

    def of(self, node: Node) -> str:
        """Ask once the nodes that it needs have ended."""
        needs = node.depends_on + node.reads
        lineage = short_hash(node.digest, *[self._lineage[name] for name in needs])
        self._lineage[node.id] = lineage
        return short_hash(self._salt_of(node), lineage, *[self._results[name] for name in needs])

    def above(self, node: Node) -> str:
        """Like its fingerprint, but the same after an edit to the node itself."""
        needs = node.depends_on + node.reads
        made_from = [self._lineage[name] + self._results[name] for name in needs]
        return short_hash(self._salt_of(node), *made_from)

    def inputs(self, node: Node) -> str:
        """Only what the nodes that it needs gave, however often they have failed."""
        results = [self._results[name].partition(" ")[0] for name in node.depends_on + node.reads]
        return short_hash(self._salt_of(node), *results)

    def end(self, node: Node, outcome: Ended) -> None:
        if isinstance(outcome, Completed):
            asked_about = [self.inputs(node)] if node.is_gate else []
            result = short_hash(outcome.output, *asked_about)
        elif failure_of(outcome) is not None:
            # A failure that a person has tried again is news to a node that cleans up after it.
            recovery = self._recovery
            tried_in = recovery.resumed_in if isinstance(outcome, Failed) else recovery.retried_in
            result = f"failed in {tried_in}"
        else:
            result = "skipped"
        self._results[node.id] = result

    def _salt_of(self, node: Node) -> str:
        """A node that a person has had done again matches nothing that it did before."""
        times = self._redone.get(node.ledger_id)
        return f"{self._salt} redone {times}" if times else self._salt
