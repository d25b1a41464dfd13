"""Turns a plan into the graph that the engine runs, with the keys that all kinds share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from executor_service.expressions.conditions import When, parse_when
from executor_service.expressions.references import OutputReference
from executor_service.graph.contexts import Attempt, Step
from executor_service.graph.joins import is_triggered
from executor_service.graph.model import (
    Condition,
    Control,
    Graph,
    Node,
    Supersede,
    TriggerRule,
    Work,
)
from executor_service.graph.outcomes import Failed
from executor_service.nodes.keys import SupersedeKeys
from executor_service.nodes.sessions import BEFORE_THE_GRAPH, Lineage
from executor_service.workflows.document import NodeSpec
from executor_service.workflows.layers import connected_pairs
from executor_service.workflows.plan import Frame, Plan
from executor_service.workflows.problems import Place
from executor_service.workflows.sites import NodeSite
from service_kit.errors import InvalidArgument, NotFound

if TYPE_CHECKING:
    from executor_service.workflows.loader import Load


class GraphBuilder:
    def __init__(self, load: Load, plan: Plan, group: NodeSite | None = None) -> None:
        self.load = load
        self.plan = plan
        # The node whose body this graph is.
        self.group = group
        self.sites: dict[str, NodeSite] = {}
        self.lineage: Lineage | None = BEFORE_THE_GRAPH
        # Upper node, lower node, and what to say if the lower does not depend on the upper.
        self.ancestors_required: list[tuple[str, str, Place, str]] = []

    def for_body(self, group: NodeSite, frame: Frame) -> GraphBuilder:
        return GraphBuilder(self.load, self.load.planner.plan(group.node.spec.body, frame), group)

    def build(self) -> Graph:
        plan = self.plan
        if not plan.layers:
            return Graph({})
        actions: dict[str, Work | Control] = {}
        for layer in plan.layers:
            if len(layer) > 1:
                self.lineage = None
            for name in layer:
                site = self.sites[name] = NodeSite(self, plan.nodes[name], self.lineage)
                actions[name] = self._action(site)
                if site.provider and len(layer) == 1:
                    self.lineage = Lineage(name, site.provider, self.lineage)
        supersedes = {
            name: self._supersedes(site)
            for name, site in self.sites.items()
            if site.node.spec.keys.superseded_by
        }
        self._check_ancestry(supersedes)
        return Graph(
            {
                name: self._node(self.sites[name], actions[name], supersedes.get(name, ()))
                for name in plan.nodes
            }
        )

    def _action(self, site: NodeSite) -> Work | Control:
        spec = site.node.spec
        assert spec.kind.build is not None
        try:
            return spec.kind.build(spec.keys, site)
        except NotFound as error:
            site.warn(f"{error} (the node fails if it is reached)")
            return Work(partial(_fail, str(error)))
        except InvalidArgument as error:
            self.load.problems.refuse(spec.place, error)
            return Work(partial(_fail, str(error)))

    def _node(
        self, site: NodeSite, action: Work | Control, superseded_by: tuple[Supersede, ...]
    ) -> Node:
        placed = site.node
        spec, keys = placed.spec, placed.spec.keys
        conditional = keys.when is not None or placed.entrances
        when = self._condition(site) if conditional else None
        return Node(
            id=placed.id,
            kind=spec.kind_name,
            action=action,
            digest=site.digest,
            ledger_id=site.ledger_id,
            depends_on=placed.depends_on,
            reads=tuple(sorted(site.waits_for.difference(placed.depends_on))),
            layer=placed.layer,
            trigger_rule=placed.trigger_rule,
            when=when,
            always_run=keys.always_run,
            superseded_by=superseded_by,
            barrier=spec.kind.barrier,
            rerun_uncertain=site.reruns_uncertain,
            output_type=keys.output_type,
        )

    def _condition(self, site: NodeSite) -> Condition | None:
        conditions: list[Condition | None] = []
        for entrance in site.node.entrances:
            site.waits_for.update(entrance.depends_on)
            spec, caller = entrance.inclusion.spec, entrance.inclusion.caller
            triggered = partial(_any_is_triggered, entrance.rules, entrance.depends_on)
            conditions += triggered, self._when(site, spec, caller)
        conditions.append(self._when(site, site.node.spec, site.node.frame))
        present = [condition for condition in conditions if condition]
        return partial(_all_hold, present) if len(present) > 1 else next(iter(present), None)

    def _when(self, site: NodeSite, spec: NodeSpec, frame: Frame) -> When | None:
        if spec.keys.when is None:
            return None
        place = spec.place.at("when")
        when = self._parse_when(spec.keys.when, site, place, frame)
        return site.read(when, place, frame) if when else None

    def _parse_when(self, text: str, site: NodeSite, place: Place, frame: Frame) -> When | None:
        try:
            when = parse_when(text, frame.scope)
        except InvalidArgument as error:
            self.load.problems.refuse(place, error)
            return None
        for reference in when.references:
            if not isinstance(reference, OutputReference) or reference.field:
                continue
            producer = frame.scope.producers.get(reference.node)
            if producer and (holder := site.locate(producer.node_id)):
                spec = holder.graph.plan.nodes[producer.node_id].spec
                if spec.kind.gives_prose and spec.kind.output_schema(spec.keys) is None:
                    self.load.problems.error(
                        place,
                        f"{reference} is free text, so comparing all of it is unreliable; "
                        "compare a field, and give a model node an `output_format`",
                    )
        return when

    def _supersedes(self, site: NodeSite) -> tuple[Supersede, ...]:
        spec, frame = site.node.spec, site.node.frame
        place, producers = spec.place.at("superseded_by"), frame.scope.producers
        supersedes = []
        for entry in spec.keys.superseded_by:
            keys = SupersedeKeys(node=entry) if isinstance(entry, str) else entry
            producer = producers.get(keys.node)
            check = self.sites.get(producer.node_id) if producer else None
            if check is None or check is site or check.node.frame is not frame:
                message = f"`superseded_by` names `{keys.node}`, which is no other node beside it"
                self.load.problems.error(place, message, "" if producer else keys.node, producers)
                continue
            when = self._parse_when(keys.when, check, place, frame) if keys.when else None
            if when:
                # It is asked when the check ends, so the check waits for whatever else it reads.
                check.read(_without(when, keys.node), place, frame)
            supersedes.append(Supersede(check.node.id, when))
        return tuple(supersedes)

    def _check_ancestry(self, supersedes: dict[str, tuple[Supersede, ...]]) -> None:
        checks = [(name, entry.check) for name, entries in supersedes.items() for entry in entries]
        required = [(upper, lower) for upper, lower, *_ in self.ancestors_required]
        connected = connected_pairs(self.plan.depends_on, self.plan.layers, checks + required)
        for upper, lower, place, complaint in self.ancestors_required:
            if (upper, lower) not in connected:
                self.load.problems.error(place, complaint)
        for name, check in checks:
            if (name, check) in connected:
                self.load.problems.error(
                    self.plan.nodes[name].spec.place.at("superseded_by"),
                    f"`{check}` runs after this node, so it can never supersede it",
                )


async def _fail(error: str, _step: Step, _attempt: Attempt) -> Failed:
    return Failed(error)


def _any_is_triggered(rules: Iterable[TriggerRule], needs: Sequence[str], step: Step) -> bool:
    return any(is_triggered(rule, needs, step.outcomes) for rule in rules)


def _all_hold(conditions: Sequence[Condition], step: Step) -> bool:
    return all(condition(step) for condition in conditions)


def _without(when: When, node: str) -> When:
    comparisons = tuple(
        comparison
        for alternative in when.alternatives
        for comparison in alternative
        if getattr(comparison.subject, "node", None) != node
    )
    return When((comparisons,), when.scope)
