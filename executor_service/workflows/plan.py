"""Lays out one graph: copies included blocks in, resolves `depends_on` and finds the layers."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from executor_service.expressions.bindings import parse_default
from executor_service.expressions.fields import declared_in
from executor_service.expressions.references import LOOP_PREV
from executor_service.expressions.scope import Binding, Producer, Scope
from executor_service.graph.model import TriggerRule
from executor_service.nodes.include import IncludeKeys
from executor_service.nodes.inputs import parse_with
from executor_service.nodes.model_keys import Written
from executor_service.workflows import inputs
from executor_service.workflows.bundle import Bundle, pack_of
from executor_service.workflows.document import (
    DEFAULT_MAX_PARALLEL,
    BudgetKeys,
    Document,
    NodeSpec,
    WorkflowKeys,
)
from executor_service.workflows.layers import find_cycle, in_layers
from executor_service.workflows.limits import MAX_DEPENDENCIES, MAX_INCLUDE_DEPTH, MAX_NODES
from executor_service.workflows.problems import Problems
from service_kit.errors import InvalidArgument, NotFound

_RESERVED_IDS = ("INPUTS", LOOP_PREV)
# The nodes that a loop or a gate adds are named like this.
_HELPER_SUFFIXES = (":gate", ":on_reject", ":until_bash")
_NOT_IN_AN_ID = re.compile(r"[\x00-\x1f]|^.{129}")


class TooLarge(Exception):
    """Ends the load at once, since includes multiply nodes and dependencies."""


class Inclusion(Struct, frozen=True):
    spec: NodeSpec
    caller: Frame
    # What the `include` node gives, without the block's defaults.
    given: Mapping[str, Binding]


class Frame(Struct, frozen=True):
    """What the nodes of one list in one file have in common."""

    document: Document
    models: tuple[Written, ...]
    scope: Scope = field(default_factory=Scope)
    # Before each id in the graph, and before each id in the ledger.
    prefix: str = ""
    ledger_prefix: str = ""
    # The includes that brought the file in, the outermost first.
    inclusions: tuple[Inclusion, ...] = ()


class Entrance(Struct, frozen=True):
    """An `include` node's join and condition, which keep its whole block from running."""

    inclusion: Inclusion
    depends_on: tuple[str, ...]
    rules: frozenset[TriggerRule]


class PlannedNode(Struct):
    id: str
    spec: NodeSpec
    frame: Frame
    trigger_rule: TriggerRule
    depends_on: tuple[str, ...] = ()
    entrances: tuple[Entrance, ...] = ()
    starts_block: bool = False
    layer: int = 0


class Members(Struct, frozen=True):
    """A list of nodes, with the blocks that it includes."""

    frame: Frame
    nodes: list[PlannedNode]
    # By the ids that the list's own nodes use.
    producers: Mapping[str, Producer]

    def sinks(self) -> tuple[str, ...]:
        needed = {name for node in self.nodes for name in node.depends_on}
        return tuple(node.id for node in self.nodes if node.id not in needed)

    def result(self) -> Producer:
        """Of a block: its `returns` node, else its first sink."""
        if returns := self.producers.get(self.frame.document.keys.returns):
            return returns
        sinks = self.sinks()
        first = next(node for node in self.nodes if node.id == sinks[0])
        return Producer(first.id, declared_in(first.spec.output_schema))


class Plan(Struct, frozen=True):
    members: Members
    nodes: Mapping[str, PlannedNode]
    depends_on: Mapping[str, tuple[str, ...]]
    layers: list[list[str]]


def top_frame(document: Document) -> Frame:
    written = Written(document.keys.provider, document.keys.model)
    return Frame(document, (written,), Scope(pack=pack_of(document.file)))


class Planner:
    def __init__(self, bundle: Bundle, problems: Problems) -> None:
        self._bundle = bundle
        self._problems = problems
        self._count = 0
        self._dependency_count = 0

    def plan(self, specs: Sequence[NodeSpec], frame: Frame) -> Plan:
        return self._lay_out(self._place(specs, frame))

    def plan_block(
        self, spec: NodeSpec, caller: Frame, more_inputs: Mapping[str, Binding]
    ) -> Plan | None:
        """An included block as a graph of its own. None if it has a fault, which is reported."""
        assert isinstance(spec.keys, IncludeKeys)
        block = self._include(spec, spec.keys, caller, more_inputs)
        if block is None:
            return None
        for node in block.nodes:
            node.starts_block |= not node.depends_on
        plan = self._lay_out(block)
        return plan if plan.layers else None

    def _lay_out(self, members: Members) -> Plan:
        nodes: dict[str, PlannedNode] = {}
        for node in members.nodes:
            if nodes.setdefault(node.id, node) is not node:
                self._problems.error(
                    node.spec.location, f"an included node has the id `{node.id}` too"
                )
        depends_on = {name: node.depends_on for name, node in nodes.items()}
        layers = in_layers(depends_on)
        if sum(map(len, layers)) < len(nodes):
            cycle = find_cycle(depends_on, layers)
            shown = cycle if len(cycle) < 12 else [*cycle[:5], "...", *cycle[-5:]]
            self._problems.error(
                nodes[cycle[0]].spec.location.at("depends_on"),
                f"dependencies form a cycle: {' -> '.join(shown)}",
            )
            layers = []
        for number, layer in enumerate(layers):
            for name in layer:
                nodes[name].layer = number
        return Plan(members, nodes, depends_on, layers)

    def _place(self, specs: Sequence[NodeSpec], frame: Frame) -> Members:
        self._count += len(specs)
        if self._count > MAX_NODES:
            raise TooLarge(f"{MAX_NODES:,} nodes")
        outer = frame.scope.producers
        own: dict[str, Producer] = {}
        producers = ChainMap(own, outer) if outer else own  # type: ignore[arg-type]
        frame = replace(frame, scope=replace(frame.scope, producers=producers))
        parts: list[tuple[NodeSpec, PlannedNode | Members]] = []
        # What depending on each id waits for.
        ends: dict[str, tuple[str, ...]] = {}
        for spec in specs:
            keys = spec.keys
            if complaint := _complaint_about_id(keys.id, ends, outer):
                self._problems.error(spec.location.at("id"), complaint)
            elif not isinstance(keys, IncludeKeys) or keys.fan_out:
                name = frame.prefix + keys.id
                parts.append((spec, PlannedNode(name, spec, frame, keys.trigger_rule)))
                own[keys.id] = Producer(name, declared_in(spec.output_schema))
                ends[keys.id] = (name,)
            elif (block := self._include(spec, keys, frame, {})) and (sinks := block.sinks()):
                parts.append((spec, block))
                own[keys.id], ends[keys.id] = block.result(), sinks
            else:
                # Its error is reported; what names it need not be.
                own[keys.id], ends[keys.id] = Producer(""), ()
                if block:
                    self._problems.error(spec.location, "the block's dependencies form a cycle")
        nodes = []
        for spec, part in parts:
            depends_on = self._dependencies(spec, ends, outer)
            if isinstance(part, PlannedNode):
                part.depends_on = depends_on
                nodes.append(part)
                self._dependency_count += len(depends_on)
            else:
                _attach(part, depends_on, self._problems)
                nodes += part.nodes
                self._dependency_count += len(depends_on) * sum(
                    bool(node.entrances) for node in part.nodes
                )
            if self._dependency_count > MAX_DEPENDENCIES:
                raise TooLarge(f"{MAX_DEPENDENCIES:,} dependencies")
        return Members(frame, nodes, own)

    def _dependencies(
        self, spec: NodeSpec, ends: Mapping[str, tuple[str, ...]], outer: Mapping[str, Producer]
    ) -> tuple[str, ...]:
        names = spec.keys.depends_on
        if len(names) == 1 and names[0] in ends:
            return ends[names[0]]
        for name in names:
            if name not in ends:
                location = spec.location.at("depends_on")
                if name in outer:
                    self._problems.error(location, f"`{name}` is outside the group's body")
                else:
                    self._problems.error(
                        location, f"it depends on an unknown node `{name}`", name, ends
                    )
        return tuple(dict.fromkeys(end for name in names for end in ends.get(name, ())))

    def _include(
        self, spec: NodeSpec, keys: IncludeKeys, caller: Frame, more_inputs: Mapping[str, Binding]
    ) -> Members | None:
        try:
            document = self._bundle.document(self._bundle.workflow(keys.include, exact=True))
            _check_nesting(document, caller)
            declared = document.keys.inputs
            inputs.check_given(document.keys.name, declared, [*keys.with_, *more_inputs])
            given = {**parse_with(keys.with_, caller.scope), **more_inputs}
        except (InvalidArgument, NotFound) as error:
            self._problems.error(spec.location.at("include"), str(error))
            return None
        self._problems.add_once(document.problems)
        if document.problems.errors:
            return None
        if document.keys.container and document.keys.container.enabled:
            self._problems.refuse_ignored(
                document.location.at("container"), "`container` is not supported"
            )
        top = caller.inclusions[0].caller.document if caller.inclusions else caller.document
        for key in _guards_lost(document.keys, top.keys):
            self._problems.refuse_ignored(
                spec.location.at("include"),
                f"the block's `{key}` holds only for a run of its own; "
                f"set it in {top.keys.name} too, or use a `workflow` node",
            )
        defaults = {name: parse_default(value) for name, value in inputs.defaults(declared).items()}
        frame = replace(
            top_frame(document),
            scope=Scope(inputs={**defaults, **given}, in_block=True, pack=pack_of(document.file)),
            prefix=f"{caller.prefix}{keys.id}__",
            ledger_prefix=f"{caller.ledger_prefix}{keys.id}__",
            inclusions=(*caller.inclusions, Inclusion(spec, caller, given)),
        )
        block = self._place(document.nodes, frame)
        check_returns(block, self._problems)
        return block if block.nodes else None


def check_returns(members: Members, problems: Problems) -> None:
    document = members.frame.document
    if (name := document.keys.returns) and name not in members.producers:
        location = document.location.at("returns")
        problems.error(
            location, f"`returns` names an unknown node `{name}`", name, members.producers
        )


def _complaint_about_id(name: str, taken: Mapping[str, object], outer: Mapping[str, object]) -> str:
    if name in taken:
        return "another node has the same id"
    if name in outer:
        return "a node outside the group has the same id"
    if name in _RESERVED_IDS or name.endswith(_HELPER_SUFFIXES):
        return "this id is reserved"
    if _NOT_IN_AN_ID.search(name):
        return "an id has at most 128 characters, and no control characters"
    return ""


def _check_nesting(document: Document, caller: Frame) -> None:
    chain = [*(each.caller.document for each in caller.inclusions), caller.document]
    names = " -> ".join(each.keys.name for each in [*chain, document])
    if any(each.file == document.file for each in chain):
        raise InvalidArgument(f"includes form a cycle: {names}")
    if len(chain) > MAX_INCLUDE_DEPTH:
        raise InvalidArgument(f"includes go more than {MAX_INCLUDE_DEPTH} levels deep: {names}")


def _guards_lost(block: WorkflowKeys, top: WorkflowKeys) -> list[str]:
    """The keys with which a block restricts its run more than the workflow that includes it."""
    own, outer = ((keys.budget or BudgetKeys()).limits() for keys in (block, top))
    limits = [
        (own.max_cost_usd, outer.max_cost_usd),
        (own.max_tokens, outer.max_tokens),
        (block.max_work_units, top.max_work_units),
    ]
    own_flags, outer_flags = (
        {
            "evidence_policy": keys.evidence_policy and keys.evidence_policy.required,
            "worktree": keys.worktree and keys.worktree.enabled,
        }
        for keys in (block, top)
    )
    lost = [key for key, flag in own_flags.items() if flag and not outer_flags[key]]
    if any(limit and not (wider and wider <= limit) for limit, wider in limits):
        lost.append("budget")
    if DEFAULT_MAX_PARALLEL != block.max_parallel < top.max_parallel:
        lost.append("max_parallel")
    return lost


def _attach(block: Members, depends_on: tuple[str, ...], problems: Problems) -> None:
    """Put an `include` node's dependencies and conditions on its block."""
    inclusion = block.frame.inclusions[-1]
    entries = [node for node in block.nodes if not node.depends_on]
    for node in entries:
        outer, own = inclusion.spec.keys.when, node.spec.keys.when
        if outer and own and "||" in outer + own:
            problems.error(
                inclusion.spec.location.at("when"),
                f"its `when` is joined with that of `{node.id}`, so neither may use `||`",
            )
        if "trigger_rule" not in node.spec.raw and "trigger_rule" in inclusion.spec.raw:
            node.trigger_rule = inclusion.spec.keys.trigger_rule
    entrance = Entrance(inclusion, depends_on, frozenset(node.trigger_rule for node in entries))
    for node in block.nodes:
        # Under any other rule a node runs only after one of the block has completed.
        if not node.depends_on or node.trigger_rule is TriggerRule.ALL_DONE:
            node.entrances = (entrance, *node.entrances)
    for node in entries:
        node.depends_on, node.starts_block = depends_on, True
