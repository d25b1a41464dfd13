"""What the loader does for a node while its kind builds it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from executor_service.expressions.environment import input_variable
from executor_service.expressions.references import InputReference, OutputReference, find_mentions
from executor_service.expressions.scope import Scope
from executor_service.expressions.templates import Template, parse_template
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Control, Graph, Node, Work
from executor_service.nodes.kind import Body, Expression, Need
from executor_service.nodes.model_keys import Asked, ModelChoice
from executor_service.nodes.sessions import Lineage
from executor_service.workflows.document import NodeSpec
from executor_service.workflows.plan import Frame, Placed
from executor_service.workflows.problems import Place
from service_kit.errors import InvalidArgument, NotFound

if TYPE_CHECKING:
    from executor_service.workflows.graphs import GraphBuilder


def _json(value: object) -> str:
    return msgspec.json.encode(value, order="deterministic").decode()


class NodeSite:
    __slots__ = ("_content", "_load", "graph", "lineage", "node", "provider", "waits_for")

    def __init__(self, graph: GraphBuilder, node: Placed, lineage: Lineage | None) -> None:
        self.graph = graph
        self.node = node
        self.lineage = lineage
        # Set if it calls a model itself.
        self.provider = ""
        self.waits_for: set[str] = set()
        self._load = graph.load
        self._content = self._definition(node.spec)
        for inclusion in node.frame.inclusions:
            self._content += self._definition(inclusion.spec)
            for binding in inclusion.given.values():
                self.read(binding, inclusion.spec.place, inclusion.caller)
        if node.frame.inclusions:
            self._content.append(self._load.count_text(repr(node.frame.document.keys.inputs)))

    def _definition(self, spec: NodeSpec) -> list[str]:
        return self._load.with_defaults(self._load.count_text(_json(spec.raw)))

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
        self._load.problems.warn(self.node.spec.place, message)

    def reads(self, parsed: Expression, *, ancestors: bool = False) -> Expression:
        return self.read(parsed, self.node.spec.place, self.node.frame, ancestors=ancestors)

    def read(
        self, parsed: Expression, place: Place, frame: Frame, *, ancestors: bool = False
    ) -> Expression:
        """`place` and `frame` are those of the text, which an `include` node may have written."""
        problems, unready = self._load.problems, set()
        for reference in parsed.references:
            if isinstance(reference, InputReference):
                self._check_input(reference, parsed.scope, place, frame)
            if not isinstance(reference, OutputReference):
                continue
            producers = parsed.scope.producers
            if reference.node not in producers:
                problems.error(place, f"{reference} names no node", reference.node, producers)
            elif complaint := self._wait_for(reference, producers[reference.node].node_id):
                # A field fails its reader only if that is reached. A whole output would be
                # silently empty in Archon, which is never what its author meant.
                fails_later = reference.field and not (reference.previous or ancestors)
                if fails_later and frame is self.node.frame:
                    problems.warn(place, f"{complaint} (the node fails if it is reached)")
                    unready.add(reference.node)
                else:
                    problems.error(place, complaint)
            elif ancestors and not reference.previous:
                complaint = f"it takes {reference}, so it must depend on `{reference.node}`"
                self._require_ancestor(producers[reference.node].node_id, place, complaint)
        if not unready:
            return parsed
        scope = dataclasses.replace(parsed.scope, unready=frozenset(unready))
        return dataclasses.replace(parsed, scope=scope)  # type: ignore[type-var]

    def check_code(self, text: str) -> None:
        place, scope = self.node.spec.place, self.scope
        for mention in find_mentions(text):
            if text[mention.start - 1 : mention.start] == "\\":
                continue
            match reference := mention.reference:
                case OutputReference(node, previous=False) if node not in scope.producers:
                    self._load.problems.error(
                        place, f"{reference} names no node", node, scope.producers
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

    def _require_ancestor(self, node_id: str, place: Place, complaint: str) -> None:
        # A body may read what is outside its group without depending on it.
        if node_id in self.graph.plan.nodes:
            self.graph.ancestors_required.append((node_id, self.node.id, place, complaint))

    def _check_input(
        self, reference: InputReference, scope: Scope, place: Place, frame: Frame
    ) -> None:
        declared = frame.document.keys.inputs or {}
        if reference.name in scope.inputs:
            return
        if frame.inclusions:
            self._load.problems.error(
                frame.inclusions[-1].spec.place,
                f"the block uses {reference}; give it under `with`",
            )
        elif declared and reference.name not in declared:
            message = f"{reference} is not declared under `inputs`, so the node will fail"
            self._load.problems.warn(place, message, reference.name, declared)

    def _find(self, need: Need) -> str:
        return self._load.bundle.find(need, self.node.frame.document.file)

    def _text(self, path: str) -> str:
        self._content.append(self._load.file_digest(path))
        return self._load.count_text(self._load.bundle.files[path])

    def script(self, name: str) -> str:
        path = self._find(Need("script", name))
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
                self._check_input(reference, scope, self.node.spec.place, self.node.frame)
            elif isinstance(reference, OutputReference):
                producer = scope.producers.get(reference.node)
                if producer and not self._wait_for(reference, producer.node_id):
                    readable[reference.node] = producer
                else:
                    self.warn(f"{reference} in command `{name}` names no earlier node")
        return Template(template.parts, dataclasses.replace(scope, producers=readable))

    def choose_model(self, provider: str | None, model: str | None) -> ModelChoice:
        from executor_service.workflows.models import choose_model

        load, frame = self._load, self.node.frame
        levels = (*frame.models, Asked(provider, model))
        choice = choose_model(
            levels, frame.document.keys, load.bundle.config, load.override, self.warn
        )
        if self.graph.group:
            choice = replace(choice, persist_session=False)
        self.provider = choice.provider
        self._content.append(_json(choice))
        load.record_model(self.ledger_id, choice, self.node.spec.raw.get("effort"))
        return choice

    def session_source(self, name: str, provider: str) -> str:
        if self.graph.group:
            raise InvalidArgument("`context.resume` cannot be used in a group")
        producer = self.scope.producers.get(name)
        source = self.graph.sites.get(producer.node_id) if producer else None
        complaint = f"`context.resume` names `{name}`, which is not a node that it depends on"
        if source is None:
            raise InvalidArgument(complaint)
        if source.provider != provider:
            raise InvalidArgument(f"`{name}` has no {provider} session to resume")
        self._require_ancestor(source.node.id, self.node.spec.place, complaint)
        self.waits_for.add(source.node.id)
        return source.node.id

    def child(self, workflow: str, inputs: Collection[str]) -> None:
        self._content.append(self._load.check_child(workflow, inputs, self.warn))

    def body(self, provider: str | None, model: str | None) -> Body:
        frame = replace(
            self.node.frame,
            models=(*self.node.frame.models, Asked(provider, model)),
            ledger_prefix=f"{self.ledger_id}.",
        )
        builder = self.graph.for_body(self, frame)
        graph = builder.build()
        self._content += [node.digest for node in graph.nodes.values()]
        plan = builder.plan
        last = replace(self.node, frame=plan.members.frame, layer=len(plan.layers))
        after = NodeSite(builder, last, None)
        return Body(graph, plan.members.sinks(), builder.lineage, after)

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
