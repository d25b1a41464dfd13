"""From a bundle of files to a Workflow. It reads nothing but the files that it is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

from msgspec import Struct

from executor_service.graph.fingerprints import short_hash
from executor_service.graph.model import Budget, Workflow
from executor_service.nodes.kind import Unsupported
from executor_service.nodes.model_keys import Asked, ModelChoice
from executor_service.nodes.schemas import requires_boolean
from executor_service.workflows import inputs
from executor_service.workflows.bundle import HOME_SCOPES, PROJECT_SCOPES, Bundle, checked_path
from executor_service.workflows.config import merge_configs, read_config
from executor_service.workflows.document import BudgetKeys, Document
from executor_service.workflows.graphs import GraphBuilder
from executor_service.workflows.limits import (
    MAX_BUNDLE_BYTES,
    MAX_FILE_BYTES,
    MAX_FILES,
    MAX_NODE_TEXT,
)
from executor_service.workflows.plan import Plan, Planner, TooLarge, check_returns, top_frame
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


def load_workflow(
    files: Mapping[str, str], workflow: str, *, provider: str = "", model: str = ""
) -> Workflow:
    """`workflow` is a name or a path in `files`. Raises InvalidArgument, listing what is wrong.

    `provider` and `model` replace the choice of every model node.
    """
    return _start(files, workflow, provider, model).run()


def list_models(
    files: Mapping[str, str], workflow: str, *, provider: str = "", model: str = ""
) -> list[ModelUse]:
    """What each model node would call, those of groups and sub-workflows included."""
    load = _start(files, workflow, provider, model)
    load.run()
    return list(load.models)


def check_sizes(files: Mapping[str, str]) -> None:
    if len(files) > MAX_FILES:
        raise InvalidArgument(f"a workflow may use at most {MAX_FILES:,} files")
    sizes = {path: len(text.encode()) for path, text in files.items()}
    for path, size in sizes.items():
        if size > MAX_FILE_BYTES:
            raise InvalidArgument(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    if sum(sizes.values()) > MAX_BUNDLE_BYTES:
        raise InvalidArgument(f"a workflow's files may hold {MAX_BUNDLE_BYTES >> 20} MiB in all")


def _start(files: Mapping[str, str], workflow: str, provider: str, model: str) -> Load:
    check_sizes(files)
    for path in files:
        if checked_path(path) != path:
            raise InvalidArgument(f"write the path {path!r} as {checked_path(path)!r}")
    if provider:
        _check_provider(provider)
    texts = {
        path: text.removeprefix("\ufeff").replace("\r\n", "\n") for path, text in files.items()
    }
    configs = [f"{scope}/config.yaml" for scope in (*PROJECT_SCOPES, *HOME_SCOPES)]
    config = merge_configs(read_config(path, texts[path]) for path in configs if path in texts)
    bundle = Bundle(texts, config)
    if not workflow and len(texts) == 1:
        (workflow,) = texts
    try:
        path = workflow if workflow in texts else bundle.workflow(workflow)
    except NotFound as error:
        raise InvalidArgument(str(error)) from None
    return Load(bundle, bundle.document(path), Asked(provider, model))


class _Child(Struct, frozen=True):
    digest: str = ""
    models: tuple[ModelUse, ...] = ()
    error: InvalidArgument | None = None


class Load:
    """The loading of one workflow."""

    def __init__(
        self, bundle: Bundle, document: Document, override: Asked, parent: Load | None = None
    ) -> None:
        self.bundle = bundle
        self.document = document
        self.override = override
        self.problems = Problems()
        self.planner = Planner(bundle, self.problems)
        self.models: dict[ModelUse, None] = {}
        self._characters = 0
        self._digests: dict[str, str] = {}
        self._depth: int = parent._depth + 1 if parent else 0
        # By path, and shared with the loads of its children.
        self._children: dict[str, _Child] = parent._children if parent else {}

    @property
    def reruns_uncertain(self) -> bool:
        return self.document.keys.on_uncertain == "rerun"

    def run(self) -> Workflow:
        document, keys, problems = self.document, self.document.keys, self.problems
        self._children[document.file] = _Child()
        problems.add_once(document.problems)
        if keys.container and keys.container.enabled:
            problems.refuse(
                document.place.at("container"), Unsupported("`container` is not supported")
            )
        # With nodes missing, whatever names them would be reported too.
        problems.raise_errors(self.bundle.files)
        try:
            plan = self.planner.plan(document.nodes, top_frame(document))
            graph = GraphBuilder(self, plan).build()
        except TooLarge as limit:
            raise InvalidArgument(
                f"{document.file}: with its includes and groups it has over {limit}"
            ) from None
        self._check_top_level(plan)
        problems.raise_errors(self.bundle.files)
        returns = plan.members.producers.get(keys.returns)
        return Workflow(
            name=keys.name.strip(),
            graph=graph,
            bind_inputs=partial(inputs.bind_inputs, keys.name, keys.inputs),
            settings=self.bundle.config.settings(),
            description=keys.description.strip(),
            result_nodes=(returns.node_id,) if returns else plan.members.sinks(),
            outcome_field=keys.outcome_field,
            budget=_budget(keys.budget or BudgetKeys()),
            max_parallel=keys.max_parallel,
            worktree=keys.worktree.enabled if keys.worktree else None,
            mutates_checkout=keys.mutates_checkout,
            evidence_required=bool(keys.evidence_policy and keys.evidence_policy.required),
            providers=frozenset(use.provider for use in self.models),
            warnings=self.bundle.config.warnings + problems.warning_lines(self.bundle.files),
        )

    def _check_top_level(self, plan: Plan) -> None:
        keys, place = self.document.keys, self.document.place
        check_returns(plan.members, self.problems)
        if keys.outcome_field:
            returns = plan.members.producers.get(keys.returns)
            node = plan.nodes.get(returns.node_id) if returns else None
            schema = node.spec.kind.output_schema(node.spec.keys) if node else None
            if not requires_boolean(schema, keys.outcome_field):
                self.problems.error(
                    place.at("outcome_field"),
                    "`outcome_field` must name a required boolean "
                    "in the `output_format` of the `returns` node",
                )
        # With model nodes, each of them reports it.
        if keys.provider and not self.override.provider and not self.problems.errors:
            try:
                _check_provider(keys.provider)
            except InvalidArgument as error:
                self.problems.refuse(place.at("provider"), error)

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
            load = Load(self.bundle, document, self.override, self)
            try:
                nodes = load.run().graph.nodes.values()
                digest = short_hash(self.file_digest(path), *(node.digest for node in nodes))
                self._children[path] = _Child(digest, tuple(load.models))
            except InvalidArgument as error:
                self._children[path] = _Child(error=error)
        return self._children[path]


def _check_provider(name: str) -> None:
    from executor_service.workflows.models import check_provider_is_known

    check_provider_is_known(name)


def _budget(keys: BudgetKeys) -> Budget:
    cost = None if keys.max_cost_usd is None else Decimal(str(keys.max_cost_usd))
    return Budget(cost, keys.max_tokens)
