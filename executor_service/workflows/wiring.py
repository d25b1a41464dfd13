"""Checks the references in a node's texts, and finds the nodes that it must wait for."""

from __future__ import annotations

from msgspec.structs import replace

from executor_service.expressions.references import InputReference, OutputReference
from executor_service.expressions.scope import Scope
from executor_service.expressions.templates import Template
from executor_service.nodes.kind import Expression
from executor_service.workflows.layers import connected_pairs
from executor_service.workflows.plan import Frame, Plan, PlannedNode
from executor_service.workflows.problems import Location, Problems


class Wiring:
    """What the nodes of one graph know of each other while it is built."""

    def __init__(self, plan: Plan, problems: Problems, group: Reader | None) -> None:
        self.plan = plan
        self.problems = problems
        # That of the node whose body this graph is.
        self.group = group
        # By node, the provider that it calls itself.
        self.providers: dict[str, str] = {}
        # Upper node, lower node, whether the lower must depend on the upper, and the error if not.
        self._orders: list[tuple[str, str, bool, Location, str]] = []

    def expect_order(
        self, upper: str, lower: str, depends: bool, location: Location, complaint: str
    ) -> None:
        """Have `check_orders` complain unless `depends` says whether `lower` is below `upper`."""
        self._orders.append((upper, lower, depends, location, complaint))

    def check_orders(self) -> None:
        pairs = [(upper, lower) for upper, lower, *_ in self._orders]
        connected = connected_pairs(self.plan.depends_on, self.plan.layers, pairs)
        for upper, lower, depends, location, complaint in self._orders:
            if ((upper, lower) in connected) != depends:
                self.problems.error(location, complaint)


class Reader:
    """One node, as a reader of inputs and of other nodes' outputs."""

    __slots__ = ("node", "waits_for", "wiring")

    def __init__(self, wiring: Wiring, node: PlannedNode) -> None:
        self.wiring = wiring
        self.node = node
        self.waits_for: set[str] = set()

    def read(
        self, parsed: Expression, location: Location, frame: Frame, *, ancestors: bool = False
    ) -> Expression:
        """`location` and `frame` are those of the text, which may be an `include` node's."""
        problems, producers, unready = self.wiring.problems, parsed.scope.producers, set()
        for reference in parsed.references:
            if isinstance(reference, InputReference):
                self._check_input(reference, parsed.scope, location, frame)
            if not isinstance(reference, OutputReference):
                continue
            if reference.node not in producers:
                problems.error(location, f"{reference} names no node", reference.node, producers)
                continue
            producer = producers[reference.node].node_id
            if complaint := self._wait_for(reference, producer):
                # A field fails its reader only if that is reached. A whole output would be
                # silently empty in Archon, which is never what its author meant.
                fails_later = reference.field and not (reference.previous or ancestors)
                if fails_later and frame is self.node.frame:
                    problems.warn(location, f"{complaint} (the node fails if it is reached)")
                    unready.add(reference.node)
                else:
                    problems.error(location, complaint)
            # A body may read what is outside its group without depending on it.
            elif ancestors and not reference.previous and producer in self.wiring.plan.nodes:
                complaint = f"it takes {reference}, so it must depend on `{reference.node}`"
                self.wiring.expect_order(producer, self.node.id, True, location, complaint)
        if not unready:
            return parsed
        scope = replace(parsed.scope, unready=frozenset(unready))
        return replace(parsed, scope=scope)  # type: ignore[type-var]

    def read_command(self, name: str, template: Template) -> Template:
        """Command files are shared between workflows, so one may name nodes that are not here."""
        scope, location, readable = template.scope, self.node.spec.location, {}
        for reference in dict.fromkeys(template.references):
            if isinstance(reference, InputReference):
                self._check_input(reference, scope, location, self.node.frame)
            elif isinstance(reference, OutputReference):
                producer = scope.producers.get(reference.node)
                if producer and not self._wait_for(reference, producer.node_id):
                    readable[reference.node] = producer
                else:
                    message = f"{reference} in command `{name}` names no earlier node"
                    self.wiring.problems.warn(location, message)
        return Template(template.parts, replace(scope, producers=readable))

    def beside(self, node_id: str) -> Reader | None:
        """This reader, or that of an enclosing group, whichever shares a graph with that node."""
        reader: Reader | None = self
        while reader and node_id not in reader.wiring.plan.nodes:
            reader = reader.wiring.group
        return reader

    def comes_after(self, node_id: str) -> bool:
        return self.wiring.plan.nodes[node_id].layer < self.node.layer

    def _wait_for(self, reference: OutputReference, node_id: str) -> str:
        """Why the reference can have no value, if so."""
        reader = self.beside(node_id)
        if reader is None:
            return ""
        if reference.previous:
            return "" if reader.wiring.group else f"{reference} names no node of an enclosing group"
        if not reader.comes_after(node_id):
            return f"{reference} has no value yet here; add `{reference.node}` to `depends_on`"
        reader.waits_for.add(node_id)
        return ""

    def _check_input(
        self, reference: InputReference, scope: Scope, location: Location, frame: Frame
    ) -> None:
        if reference.name in scope.inputs:
            return
        declared = frame.document.keys.inputs or {}
        if frame.inclusions:
            self.wiring.problems.error(
                frame.inclusions[-1].spec.location,
                f"the block uses {reference}; give it under `with`",
            )
        elif declared and reference.name not in declared:
            message = f"{reference} is not declared under `inputs`, so the node will fail"
            self.wiring.problems.warn(location, message, reference.name, declared)
