"""What is gathered while one workflow loads: its problems, models and sub-workflows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from msgspec import Struct

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Node, Workflow
from executor_service.nodes.kind import Site, Unsupported
from executor_service.nodes.model_keys import Asked, ModelChoice
from executor_service.workflows import inputs
from executor_service.workflows.bundle import Bundle
from executor_service.workflows.digests import Digests
from executor_service.workflows.document import Document
from executor_service.workflows.limits import MAX_NODE_TEXT
from executor_service.workflows.plan import Planner, TooLarge
from executor_service.workflows.problems import Problems
from service_kit.errors import InvalidArgument, NotFound

# The engine starts no run below this depth, so there is nothing to check there.
_DEEPEST_CHILD = 5


class ModelUse(Struct, frozen=True):
    workflow: str
    node: str
    provider: str
    # Empty if the provider chooses.
    model: str
    effort: str


class _Child(Struct, frozen=True):
    digest: str = ""
    models: tuple[ModelUse, ...] = ()
    demands_worktree: bool = False
    error: InvalidArgument | None = None


class Load:
    """`build` turns a load into its workflow. It is kept here for the loads of sub-workflows."""

    def __init__(
        self,
        bundle: Bundle,
        document: Document,
        override: Asked,
        first_release: bool,
        build: Callable[[Load], Workflow],
        parent: Load | None = None,
    ) -> None:
        self.bundle = bundle
        self.document = document
        self.override = override
        # By top-level node, a model that replaces that of `override`.
        self.node_models: Mapping[str, str] = {}
        self.first_release = first_release
        self.problems = Problems(first_release)
        self.digests = Digests(bundle, inputs.defaults(document.keys.inputs), first_release)
        self.planner = Planner(bundle, self.problems)
        self.models: dict[ModelUse, None] = {}
        self.work_nodes: dict[str, Node] = {}
        # As `Workflow.worktree`. A sub-workflow that works in this run's directory may set it.
        self.worktree = document.keys.worktree.enabled if document.keys.worktree else None
        self._build = build
        self._characters = 0
        self._depth: int = parent._depth + 1 if parent else 0
        # By path, and shared with the loads of its children.
        self._children: dict[str, _Child] = parent._children if parent else {}
        self._children[document.file] = _Child()

    def count_text(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_NODE_TEXT:
            raise TooLarge(f"{MAX_NODE_TEXT >> 20} MiB of text")
        return text

    def record_model(self, node: str, choice: ModelChoice, effort: str | None) -> None:
        effort = effort or choice.options.get("effort", "")
        use = ModelUse(self.document.keys.name, node, choice.provider, choice.model, effort)
        self.models[use] = None

    def check_child(self, name: str, given: Collection[str], isolated: bool, site: Site) -> str:
        """A digest of the child. What is wrong with it fails only the node that starts it."""
        if self.document.keys.max_work_units:
            site.refuse_ignored("`budget.max_work_units` cannot count a sub-run; use `include`")
        try:
            path = self.bundle.workflow(name)
            child = self._child(path)
            if child.error:
                raise child.error
            keys = self.bundle.document(path).keys
            if not self.bundle.workflows_matching(name, loosely=False):
                site.warn(f"`{name}` is taken to mean workflow {keys.name}; write that name")
            self.models.update(dict.fromkeys(child.models))
            inputs.check_given(keys.name, keys.inputs, given)
        except Unsupported:
            raise
        except (InvalidArgument, NotFound) as error:
            site.warn(f"it fails if it is reached: {str(error).splitlines()[0]}")
            return ""
        if child.demands_worktree and not isolated:
            if self.worktree is False:
                site.refuse_ignored(
                    f"workflow {keys.name} demands a worktree, and this one never has one; "
                    "give the node `isolation: worktree`"
                )
            elif not self.first_release:
                self.worktree = True
        return child.digest

    def _child(self, path: str) -> _Child:
        if self._depth >= _DEEPEST_CHILD:
            return _Child()
        if path not in self._children:
            document = self.bundle.document(path)
            load = Load(self.bundle, document, self.override, self.first_release, self._build, self)
            try:
                nodes = self._build(load).graph.nodes.values()
                digest = short_hash(self.digests.of_file(path), *(node.digest for node in nodes))
                self._children[path] = _Child(digest, tuple(load.models), bool(load.worktree))
            except InvalidArgument as error:
                self._children[path] = _Child(error=error)
        return self._children[path]
