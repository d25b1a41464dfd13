"""What the loader does for a node while its kind builds it, and the digest that results."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from executor_service.expressions.environment import input_variable
from executor_service.expressions.references import InputReference, OutputReference, find_mentions
from executor_service.expressions.scope import Binding, Scope
from executor_service.expressions.templates import Template, parse_template
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Control, Graph, Node, Work
from executor_service.nodes.keys import ModelName
from executor_service.nodes.kind import Body, Expression, Need
from executor_service.nodes.model_keys import Asked, ModelChoice, Written
from executor_service.nodes.sessions import Lineage
from executor_service.workflows.document import NodeSpec
from executor_service.workflows.load import Load
from executor_service.workflows.plan import Plan
from executor_service.workflows.wiring import Reader, Wiring
from service_kit.errors import InvalidArgument, NotFound

_ONLY_IN_ARCHON = re.compile(
    "archon:script|ARCHON_CLI_COMMAND|ARCHON_NODE_EXECUTION|TYPED_ARTIFACTS_FILE|NODE_OUTCOMES_FILE"
)


class BuiltGraph(Struct, frozen=True):
    graph: Graph
    wiring: Wiring
    # The sessions that its last layer leaves.
    lineage: Lineage | None


class NodeSite:
    """It implements `Site`. `group` is the site of the node whose body holds this one."""

    def __init__(
        self,
        load: Load,
        reader: Reader,
        lineage: Lineage | None,
        group: NodeSite | None,
        build_graph: Callable[[Load, Plan, NodeSite], BuiltGraph],
    ) -> None:
        self.reader = reader
        self.node = node = reader.node
        self.lineage = lineage
        self.ledger_id = node.frame.ledger_prefix + node.spec.keys.id
        self.scope = node.frame.scope
        self.starts_block = node.starts_block
        # The node outside its group whose session it continues, if any.
        self.outer_session = ""
        self._load = load
        self._digests = load.digests
        self._group = group
        self._build_graph = build_graph
        # What its digest is a hash of.
        self._content = self._definition(node.spec)
        for inclusion in node.frame.inclusions:
            self._content += self._definition(inclusion.spec)
            for binding in inclusion.given.values():
                reader.read(binding, inclusion.spec.location, inclusion.caller)
        if node.frame.inclusions:
            self._content.append(load.count_text(repr(node.frame.document.keys.inputs)))

    @property
    def digest(self) -> str:
        return short_hash(*self._content)

    @property
    def reruns_uncertain(self) -> bool:
        if choice := self.node.spec.keys.on_uncertain:
            return choice == "rerun"
        if self.node.frame.document.keys.on_uncertain == "rerun":
            return True
        if self._group:
            return self._group.reruns_uncertain
        return self._load.document.keys.on_uncertain == "rerun"

    def warn(self, message: str) -> None:
        self._load.problems.warn(self.node.spec.location, message)

    def refuse_ignored(self, message: str) -> None:
        self._load.problems.refuse_ignored(self.node.spec.location, message)

    def reads_every_input(self) -> None:
        self._content += self._digests.every_default

    def reads(self, parsed: Expression, *, ancestors: bool = False) -> Expression:
        node = self.node
        return self.reader.read(parsed, node.spec.location, node.frame, ancestors=ancestors)

    def check_code(self, text: str) -> None:
        self._content += self._digests.unnamed_defaults
        location, scope = self.node.spec.location, self.scope
        for mention in find_mentions(text):
            if text[mention.start - 1 : mention.start] == "\\":
                continue
            match reference := mention.reference:
                case OutputReference(node, previous=False) if node not in scope.producers:
                    # Outside a comment, `reads` refuses it too.
                    self._load.problems.warn(
                        location, f"{reference} names no node", node, scope.producers
                    )
                case InputReference(name) if not scope.in_block:
                    self.warn(
                        f"{reference} is not replaced in a shell or script; "
                        f"read the environment variable {input_variable(name)}"
                    )

    def script(self, name: str) -> str:
        path = self._find(Need("script", name))
        self._content += self._digests.unnamed_defaults
        self._check_archon_only(self._load.bundle.files[path])
        self._content += map(self._digests.of_file, self._load.bundle.script_files(path))
        return path

    def file(self, path: str) -> str:
        return self._text(Need("file", path))

    def command(self, name: str, scope: Scope) -> Template:
        text = self._text(Need("command", name))
        if not text.strip():
            raise NotFound(f"the file of command `{name}` is blank")
        return self.reader.read_command(name, parse_template(text, scope))

    def choose_model(self, provider: str | None, model: ModelName | None) -> ModelChoice:
        from executor_service.workflows.models import choose_model

        load, frame = self._load, self.node.frame
        written = (*frame.models, Written(provider, model))
        choice, hashed_model = choose_model(
            written, frame.document.keys, load.bundle.config, self._override, self
        )
        if self._group:
            choice = replace(choice, persist_session=False)
        self.reader.wiring.providers[self.node.id] = choice.provider
        self._content.append(_json(replace(choice, model=hashed_model)))
        load.record_model(self.ledger_id, choice, self.node.spec.raw.get("effort"))
        return choice

    def session_source(self, name: str, provider: str) -> str:
        source = self.scope.producers[name].node_id if name in self.scope.producers else ""
        holder = self.reader.beside(source)
        complaint = f"`context.resume` names `{name}`, which is not a node that it depends on"
        if holder is None or not holder.comes_after(source):
            raise InvalidArgument(complaint)
        if holder.wiring.providers.get(source) != provider:
            raise InvalidArgument(f"`{name}` has no {provider} session to resume")
        holder.wiring.expect_order(source, holder.node.id, True, self.node.spec.location, complaint)
        holder.waits_for.add(source)
        if holder is not self.reader:
            self.outer_session = source
        return source

    def child(self, workflow: str, inputs: Collection[str]) -> None:
        isolated = self.node.spec.raw.get("isolation") == "worktree"
        self._content.append(self._load.check_child(workflow, inputs, isolated, self))

    def body(self, provider: str | None, model: ModelName | None) -> Body:
        frame = replace(
            self.node.frame,
            models=(*self.node.frame.models, Written(provider, model)),
            ledger_prefix=f"{self.ledger_id}.",
        )
        plan = self._load.planner.plan(self.node.spec.body, frame)
        built = self._build_graph(self._load, plan, self)
        self._content += [node.digest for node in built.graph.nodes.values()]
        last = replace(self.node, frame=plan.members.frame, layer=len(plan.layers))
        after = NodeSite(self._load, Reader(built.wiring, last), None, self, self._build_graph)
        results, questions = [], []
        for name in plan.members.sinks():
            sink = plan.nodes[name]
            if sink.spec.kind.is_question(sink.spec.keys):
                questions.append(name)
                results += [each for each in plan.nodes if each in sink.depends_on] or [name]
            else:
                results.append(name)
        return Body(built.graph, tuple(results), tuple(questions), built.lineage, after)

    def block(self, more_inputs: Mapping[str, Binding]) -> tuple[Graph, str]:
        plan = self._load.planner.plan_block(self.node.spec, self.node.frame, more_inputs)
        if plan is None:
            return Graph({}), ""
        graph = self._build_graph(self._load, plan, self).graph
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
        return Graph({node.id: self.listed(node)})

    def listed(self, node: Node) -> Node:
        """Lets a pod find a Work node by its ledger id, even in a body."""
        if isinstance(node.action, Work):
            self._load.work_nodes[node.ledger_id] = node
        return node

    @property
    def _override(self) -> Asked:
        if self._group:
            return self._group._override
        override = self._load.override
        return replace(override, model=self._load.node_models.get(self.node.id, override.model))

    def _definition(self, spec: NodeSpec) -> list[str]:
        text = self._load.count_text(_json(spec.raw))
        if not spec.body:
            self._check_archon_only(text)
        return self._digests.with_defaults(text) + self._digests.of_shared_files(
            spec.location.file, text
        )

    def _check_archon_only(self, text: str) -> None:
        if found := _ONLY_IN_ARCHON.search(text):
            self.warn(f"it uses {found[0]}, which only Archon provides")

    def _find(self, need: Need) -> str:
        return self._load.bundle.find(need, self.node.frame.document.file)

    def _text(self, need: Need) -> str:
        path = self._find(need)
        text = self._load.count_text(self._load.bundle.files[path])
        self._check_archon_only(text)
        self._content += self._digests.of_file(path), *self._digests.of_shared_files(path, text)
        return text


def _json(value: object) -> str:
    return msgspec.json.encode(value, order="deterministic").decode()
