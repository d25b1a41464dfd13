"""Turns a plan into the graph that the engine runs, with the keys that all kinds share."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from executor_service.expressions.conditions import When, parse_when
from executor_service.expressions.environment import input_variable
from executor_service.expressions.references import InputReference, OutputReference, find_mentions
from executor_service.expressions.scope import Binding, Scope
from executor_service.expressions.templates import Template, parse_template
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.joins import is_triggered
from executor_service.graph.model import (
    Attempt,
    Condition,
    Control,
    Graph,
    Node,
    Step,
    Supersede,
    TriggerRule,
    Work,
)
from executor_service.graph.outcomes import Failed
from executor_service.nodes.checkout_guard import guarding_the_checkout
from executor_service.nodes.keys import ModelName, SupersedeKeys
from executor_service.nodes.kind import Body, Expression, Need
from executor_service.nodes.model_keys import Asked, ModelChoice, Written
from executor_service.nodes.own_branch import on_its_own_branch
from executor_service.nodes.sessions import BEFORE_THE_GRAPH, Lineage
from executor_service.workflows.document import NodeSpec
from executor_service.workflows.layers import connected_pairs
from executor_service.workflows.load import Load
from executor_service.workflows.plan import Frame, Plan, PlannedNode
from executor_service.workflows.problems import Location
from service_kit.errors import InvalidArgument, NotFound

_ONLY_IN_ARCHON = re.compile(
    "archon:script|ARCHON_CLI_COMMAND|ARCHON_NODE_EXECUTION|TYPED_ARTIFACTS_FILE|NODE_OUTCOMES_FILE"
)


class GraphBuilder:
    def __init__(self, load: Load, plan: Plan, group: NodeSite | None = None) -> None:
        self.load = load
        self.plan = plan
        # The node whose body this graph is.
        self.group = group
        self.sites: dict[str, NodeSite] = {}
        self.lineage: Lineage | None = BEFORE_THE_GRAPH
        # Upper node, lower node, and what to say if the lower does not depend on the upper.
        self.ancestors_required: list[tuple[str, str, Location, str]] = []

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
        try:
            action = spec.kind.build(spec.keys, site)
        except NotFound as error:
            site.warn(f"{error} (the node fails if it is reached)")
            return Work(partial(_fail, str(error)))
        except InvalidArgument as error:
            self.load.problems.refuse(spec.location, error)
            return Work(partial(_fail, str(error)))
        if isinstance(action, Work) and site.outer_session:
            action = on_its_own_branch(action, site.node.id, site.outer_session)
        if isinstance(action, Work) and not getattr(spec.keys, "mutates_checkout", True):
            action = guarding_the_checkout(action)
        return action

    def _node(
        self, site: NodeSite, action: Work | Control, superseded_by: tuple[Supersede, ...]
    ) -> Node:
        planned = site.node
        spec, keys = planned.spec, planned.spec.keys
        conditional = keys.when is not None or planned.entrances
        when = self._condition(site) if conditional else None
        return Node(
            id=planned.id,
            kind=spec.kind_name,
            action=action,
            digest=site.digest,
            ledger_id=site.ledger_id,
            depends_on=planned.depends_on,
            reads=tuple(sorted(site.waits_for.difference(planned.depends_on))),
            layer=planned.layer,
            trigger_rule=planned.trigger_rule,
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
        location = spec.location.at("when")
        when = self._parse_when(spec.keys.when, site, location, frame)
        return site.read(when, location, frame) if when else None

    def _parse_when(
        self, text: str, site: NodeSite, location: Location, frame: Frame
    ) -> When | None:
        try:
            when = parse_when(text, frame.scope)
        except InvalidArgument as error:
            self.load.problems.refuse(location, error)
            return None
        for reference in when.references:
            if not isinstance(reference, OutputReference) or reference.field:
                continue
            producer = frame.scope.producers.get(reference.node)
            if producer and (holder := site.locate(producer.node_id)):
                spec = holder.graph.plan.nodes[producer.node_id].spec
                if spec.kind.gives_prose and spec.kind.output_schema(spec.keys) is None:
                    self.load.problems.error(
                        location,
                        f"{reference} is free text, so comparing all of it is unreliable; "
                        "compare a field, and give a model node an `output_format`",
                    )
        return when

    def _supersedes(self, site: NodeSite) -> tuple[Supersede, ...]:
        spec, frame = site.node.spec, site.node.frame
        location, producers = spec.location.at("superseded_by"), frame.scope.producers
        supersedes = []
        for entry in spec.keys.superseded_by:
            keys = SupersedeKeys(node=entry) if isinstance(entry, str) else entry
            producer = producers.get(keys.node)
            check = self.sites.get(producer.node_id) if producer else None
            if check is None or check is site or check.node.frame is not frame:
                message = f"`superseded_by` names `{keys.node}`, which is no other node beside it"
                self.load.problems.error(
                    location, message, "" if producer else keys.node, producers
                )
                continue
            when = self._parse_when(keys.when, check, location, frame) if keys.when else None
            if when:
                # It is asked when the check ends, so the check waits for whatever else it reads.
                check.read(_without(when, keys.node), location, frame)
            supersedes.append(Supersede(check.node.id, when))
        return tuple(supersedes)

    def _check_ancestry(self, supersedes: dict[str, tuple[Supersede, ...]]) -> None:
        checks = [(name, entry.check) for name, entries in supersedes.items() for entry in entries]
        required = [(upper, lower) for upper, lower, *_ in self.ancestors_required]
        connected = connected_pairs(self.plan.depends_on, self.plan.layers, checks + required)
        for upper, lower, location, complaint in self.ancestors_required:
            if (upper, lower) not in connected:
                self.load.problems.error(location, complaint)
        for name, check in checks:
            if (name, check) in connected:
                self.load.problems.error(
                    self.plan.nodes[name].spec.location.at("superseded_by"),
                    f"`{check}` runs after this node, so it can never supersede it",
                )


class NodeSite:
    """What the loader does for a node while its kind builds it. It implements `Site`."""

    __slots__ = (
        "_content",
        "_load",
        "graph",
        "lineage",
        "node",
        "outer_session",
        "provider",
        "waits_for",
    )

    def __init__(self, graph: GraphBuilder, node: PlannedNode, lineage: Lineage | None) -> None:
        self.graph = graph
        self.node = node
        self.lineage = lineage
        # Set if it calls a model itself.
        self.provider = ""
        # The node outside its group whose session it continues, if any.
        self.outer_session = ""
        self.waits_for: set[str] = set()
        self._load = graph.load
        self._content = self._definition(node.spec)
        for inclusion in node.frame.inclusions:
            self._content += self._definition(inclusion.spec)
            for binding in inclusion.given.values():
                self.read(binding, inclusion.spec.location, inclusion.caller)
        if node.frame.inclusions:
            self._content.append(self._load.count_text(repr(node.frame.document.keys.inputs)))

    def _definition(self, spec: NodeSpec) -> list[str]:
        text = self._load.count_text(_json(spec.raw))
        if not spec.body:
            self._check_archon_only(text)
        return self._load.with_defaults(text) + self._shared_digests(spec.location.file, text)

    def _shared_digests(self, owner: str, text: str) -> list[str]:
        return [*map(self._load.file_digest, self._load.bundle.shared_files(owner, text))]

    def _check_archon_only(self, text: str) -> None:
        if found := _ONLY_IN_ARCHON.search(text):
            self.warn(f"it uses {found[0]}, which only Archon provides")

    @property
    def ledger_id(self) -> str:
        return self.node.frame.ledger_prefix + self.node.spec.keys.id

    @property
    def scope(self) -> Scope:
        return self.node.frame.scope

    @property
    def starts_block(self) -> bool:
        return self.node.starts_block

    @property
    def digest(self) -> str:
        return short_hash(*self._content)

    @property
    def reruns_uncertain(self) -> bool:
        graph = self.graph
        if choice := self.node.spec.keys.on_uncertain:
            return choice == "rerun"
        inherited = graph.group.reruns_uncertain if graph.group else graph.load.reruns_uncertain
        return inherited or self.node.frame.document.keys.on_uncertain == "rerun"

    def warn(self, message: str) -> None:
        self._load.problems.warn(self.node.spec.location, message)

    def refuse_ignored(self, message: str) -> None:
        self._load.problems.refuse_ignored(self.node.spec.location, message)

    def reads_every_input(self) -> None:
        self._content += self._load.every_default

    def reads(self, parsed: Expression, *, ancestors: bool = False) -> Expression:
        return self.read(parsed, self.node.spec.location, self.node.frame, ancestors=ancestors)

    def read(
        self, parsed: Expression, location: Location, frame: Frame, *, ancestors: bool = False
    ) -> Expression:
        """`location` and `frame` are those of the text, which may be an `include` node's."""
        problems, unready = self._load.problems, set()
        for reference in parsed.references:
            if isinstance(reference, InputReference):
                self._check_input(reference, parsed.scope, location, frame)
            if not isinstance(reference, OutputReference):
                continue
            producers = parsed.scope.producers
            if reference.node not in producers:
                problems.error(location, f"{reference} names no node", reference.node, producers)
            elif complaint := self._wait_for(reference, producers[reference.node].node_id):
                # A field fails its reader only if that is reached. A whole output would be
                # silently empty in Archon, which is never what its author meant.
                fails_later = reference.field and not (reference.previous or ancestors)
                if fails_later and frame is self.node.frame:
                    problems.warn(location, f"{complaint} (the node fails if it is reached)")
                    unready.add(reference.node)
                else:
                    problems.error(location, complaint)
            elif ancestors and not reference.previous:
                complaint = f"it takes {reference}, so it must depend on `{reference.node}`"
                self._require_ancestor(producers[reference.node].node_id, location, complaint)
        if not unready:
            return parsed
        scope = dataclasses.replace(parsed.scope, unready=frozenset(unready))
        return dataclasses.replace(parsed, scope=scope)  # type: ignore[type-var]

    def check_code(self, text: str) -> None:
        self._content += self._load.unnamed_defaults
        location, scope = self.node.spec.location, self.scope
        for mention in find_mentions(text):
            if text[mention.start - 1 : mention.start] == "\\":
                continue
            match reference := mention.reference:
                case OutputReference(node, previous=False) if node not in scope.producers:
                    # Outside a comment, `read` refuses it too.
                    self._load.problems.warn(
                        location, f"{reference} names no node", node, scope.producers
                    )
                case InputReference(name) if not scope.in_block:
                    self.warn(
                        f"{reference} is not replaced in a shell or script; "
                        f"read the environment variable {input_variable(name)}"
                    )

    def locate(self, node_id: str) -> NodeSite | None:
        """This site, or the enclosing group's, whichever shares a graph with that node."""
        site: NodeSite | None = self
        while site and node_id not in site.graph.plan.nodes:
            site = site.graph.group
        return site

    def _wait_for(self, reference: OutputReference, node_id: str) -> str:
        """Why the reference can have no value, if so."""
        site = self.locate(node_id)
        if site is None:
            return ""
        if reference.previous:
            return "" if site.graph.group else f"{reference} names no node of an enclosing group"
        if site.graph.plan.nodes[node_id].layer >= site.node.layer:
            return f"{reference} has no value yet here; add `{reference.node}` to `depends_on`"
        site.waits_for.add(node_id)
        return ""

    def _require_ancestor(self, node_id: str, location: Location, complaint: str) -> None:
        # A body may read what is outside its group without depending on it.
        if node_id in self.graph.plan.nodes:
            self.graph.ancestors_required.append((node_id, self.node.id, location, complaint))

    def _check_input(
        self, reference: InputReference, scope: Scope, location: Location, frame: Frame
    ) -> None:
        declared = frame.document.keys.inputs or {}
        if reference.name in scope.inputs:
            return
        if frame.inclusions:
            self._load.problems.error(
                frame.inclusions[-1].spec.location,
                f"the block uses {reference}; give it under `with`",
            )
        elif declared and reference.name not in declared:
            message = f"{reference} is not declared under `inputs`, so the node will fail"
            self._load.problems.warn(location, message, reference.name, declared)

    def _find(self, need: Need) -> str:
        return self._load.bundle.find(need, self.node.frame.document.file)

    def _text(self, path: str) -> str:
        text = self._load.count_text(self._load.bundle.files[path])
        self._check_archon_only(text)
        self._content += self._load.file_digest(path), *self._shared_digests(path, text)
        return text

    def script(self, name: str) -> str:
        path = self._find(Need("script", name))
        self._content += self._load.unnamed_defaults
        self._check_archon_only(self._load.bundle.files[path])
        self._content += map(self._load.file_digest, self._load.bundle.script_files(path))
        return path

    def file(self, path: str) -> str:
        return self._text(self._find(Need("file", path)))

    def command(self, name: str, scope: Scope) -> Template:
        """Command files are shared between workflows, so one may name nodes that are not here."""
        text = self._text(self._find(Need("command", name)))
        if not text.strip():
            raise NotFound(f"the file of command `{name}` is blank")
        template = parse_template(text, scope)
        readable = {}
        for reference in dict.fromkeys(template.references):
            if isinstance(reference, InputReference):
                self._check_input(reference, scope, self.node.spec.location, self.node.frame)
            elif isinstance(reference, OutputReference):
                producer = scope.producers.get(reference.node)
                if producer and not self._wait_for(reference, producer.node_id):
                    readable[reference.node] = producer
                else:
                    self.warn(f"{reference} in command `{name}` names no earlier node")
        return Template(template.parts, dataclasses.replace(scope, producers=readable))

    @property
    def _override(self) -> Asked:
        if self.graph.group:
            return self.graph.group._override
        override = self._load.override
        return replace(override, model=self._load.node_models.get(self.node.id, override.model))

    def choose_model(self, provider: str | None, model: ModelName | None) -> ModelChoice:
        from executor_service.workflows.models import choose_model, preferred

        load, frame = self._load, self.node.frame
        written = (*frame.models, Written(provider, model))
        levels = [preferred(each, load.bundle.config) for each in written]
        choice, hashed_model = choose_model(
            levels, frame.document.keys, load.bundle.config, self._override, self
        )
        if self.graph.group:
            choice = replace(choice, persist_session=False)
        self.provider = choice.provider
        self._content.append(_json(replace(choice, model=hashed_model)))
        load.record_model(self.ledger_id, choice, self.node.spec.raw.get("effort"))
        return choice

    def session_source(self, name: str, provider: str) -> str:
        producer = self.scope.producers.get(name)
        holder = self.locate(producer.node_id) if producer else None
        source = holder.graph.sites.get(producer.node_id) if holder and producer else None
        complaint = f"`context.resume` names `{name}`, which is not a node that it depends on"
        if holder is None or source is None:
            raise InvalidArgument(complaint)
        if source.provider != provider:
            raise InvalidArgument(f"`{name}` has no {provider} session to resume")
        holder._require_ancestor(source.node.id, self.node.spec.location, complaint)
        holder.waits_for.add(source.node.id)
        if holder is not self:
            self.outer_session = source.node.id
        return source.node.id

    def child(self, workflow: str, inputs: Collection[str]) -> None:
        isolated = self.node.spec.raw.get("isolation") == "worktree"
        self._content.append(self._load.check_child(workflow, inputs, isolated, self))

    def body(self, provider: str | None, model: ModelName | None) -> Body:
        frame = replace(
            self.node.frame,
            models=(*self.node.frame.models, Written(provider, model)),
            ledger_prefix=f"{self.ledger_id}.",
        )
        builder = self.graph.for_body(self, frame)
        graph = builder.build()
        self._content += [node.digest for node in graph.nodes.values()]
        plan = builder.plan
        last = replace(self.node, frame=plan.members.frame, layer=len(plan.layers))
        after = NodeSite(builder, last, None)
        results, questions = [], []
        for name in plan.members.sinks():
            sink = plan.nodes[name]
            if sink.spec.kind.is_question(sink.spec.keys):
                questions.append(name)
                results += [each for each in plan.nodes if each in sink.depends_on] or [name]
            else:
                results.append(name)
        return Body(graph, tuple(results), tuple(questions), builder.lineage, after)

    def block(self, more_inputs: Mapping[str, Binding]) -> tuple[Graph, str]:
        plan = self._load.planner.plan_block(self.node.spec, self.node.frame, more_inputs)
        if plan is None:
            return Graph({}), ""
        graph = GraphBuilder(self._load, plan, self).build()
        result = plan.members.result().node_id
        self._content += [result, *(node.digest for node in graph.nodes.values())]
        return graph, result

    def helper(self, suffix: str, kind: str, action: Work | Control) -> Graph:
        node = Node(
            id=self.node.id + suffix,
            kind=kind,
            action=action,
            digest=self.digest,
            ledger_id=self.ledger_id + suffix,
            rerun_uncertain=self.reruns_uncertain,
        )
        return Graph({node.id: node})


def _json(value: object) -> str:
    return msgspec.json.encode(value, order="deterministic").decode()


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
