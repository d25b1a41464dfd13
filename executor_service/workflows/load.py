"""What is gathered while one workflow loads: its problems, models, digests and sub-workflows."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from msgspec import Struct

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Workflow
from executor_service.nodes.kind import Unsupported
from executor_service.nodes.model_keys import Asked, ModelChoice
from executor_service.workflows import inputs
from executor_service.workflows.bundle import Bundle
from executor_service.workflows.document import Document
from executor_service.workflows.limits import (
    MAX_NODE_TEXT,
)
from executor_service.workflows.plan import Planner, TooLarge
from executor_service.workflows.problems import Problems
from service_kit.errors import InvalidArgument, NotFound

# The engine starts no run below this depth, so there is nothing to check there.
_DEEPEST_CHILD = 5


@dataclass(frozen=True, slots=True)
class ModelUse:
    workflow: str
    node: str
    provider: str
    # Empty if the provider chooses.
    model: str
    effort: str


class _Child(Struct, frozen=True):
    digest: str = ""
    models: tuple[ModelUse, ...] = ()
    error: InvalidArgument | None = None


class Load:
    """`build` turns a load into its workflow. It is kept here for the loads of sub-workflows."""

    def __init__(
        self,
        bundle: Bundle,
        document: Document,
        override: Asked,
        build: Callable[[Load], Workflow],
        parent: Load | None = None,
    ) -> None:
        self.bundle = bundle
        self.document = document
        self.override = override
        self.problems = Problems()
        self.planner = Planner(bundle, self.problems)
        self.models: dict[ModelUse, None] = {}
        self._build = build
        self._characters = 0
        self._digests: dict[str, str] = {}
        self._depth: int = parent._depth + 1 if parent else 0
        # By path, and shared with the loads of its children.
        self._children: dict[str, _Child] = parent._children if parent else {}
        self._children[document.file] = _Child()

    @property
    def reruns_uncertain(self) -> bool:
        return self.document.keys.on_uncertain == "rerun"

    def count_text(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_NODE_TEXT:
            raise TooLarge(f"{MAX_NODE_TEXT >> 20} MiB of text")
        return text

    def with_defaults(self, text: str) -> list[str]:
        """A text and the defaults that it reads, since a reload may change either."""
        return [text, *inputs.defaults_named_in(self.document.keys.inputs, text)]

    def file_digest(self, path: str) -> str:
        if path not in self._digests:
            self._digests[path] = short_hash(*self.with_defaults(self.bundle.files[path]))
        return self._digests[path]

    def record_model(self, node: str, choice: ModelChoice, effort: str | None) -> None:
        effort = effort or choice.options.get("effort", "")
        use = ModelUse(self.document.keys.name, node, choice.provider, choice.model, effort)
        self.models[use] = None

    def check_child(self, name: str, given: Collection[str], warn: Callable[[str], None]) -> str:
        """A digest of the child. What is wrong with it fails only the node that starts it."""
        try:
            path = self.bundle.workflow(name)
            child = self._child(path)
            if child.error:
                raise child.error
            keys = self.bundle.document(path).keys
            self.models.update(dict.fromkeys(child.models))
            inputs.check_given(keys.name, keys.inputs, given)
        except Unsupported:
            raise
        except (InvalidArgument, NotFound) as error:
            warn(f"it fails if it is reached: {str(error).splitlines()[0]}")
            return ""
        return child.digest

    def _child(self, path: str) -> _Child:
        if self._depth >= _DEEPEST_CHILD:
            return _Child()
        if path not in self._children:
            document = self.bundle.document(path)
            load = Load(self.bundle, document, self.override, self._build, self)
            try:
                nodes = self._build(load).graph.nodes.values()
                digest = short_hash(self.file_digest(path), *(node.digest for node in nodes))
                self._children[path] = _Child(digest, tuple(load.models))
            except InvalidArgument as error:
                self._children[path] = _Child(error=error)
        return self._children[path]
