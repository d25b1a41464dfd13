"""From a bundle of files to a Workflow. It reads nothing but the files that it is given."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from executor_service.graph.model import Workflow
from executor_service.nodes.kind import Unsupported
from executor_service.nodes.model_keys import Asked
from executor_service.nodes.schemas import requires_boolean
from executor_service.workflows import inputs
from executor_service.workflows.bundle import HOME_SCOPES, PROJECT_SCOPES, Bundle, checked_path
from executor_service.workflows.config import merge_configs, read_config
from executor_service.workflows.document import BudgetKeys, ContainerKeys
from executor_service.workflows.graphs import build_graph
from executor_service.workflows.limits import MAX_BUNDLE_BYTES, MAX_FILE_BYTES, MAX_FILES
from executor_service.workflows.load import Load, ModelUse
from executor_service.workflows.plan import Plan, TooLarge, check_returns, top_frame
from service_kit.errors import InvalidArgument, NotFound


def load_workflow(
    files: Mapping[str, str],
    workflow: str,
    *,
    provider: str = "",
    model: str = "",
    node_models: Mapping[str, str] | None = None,
    first_release: bool = False,
) -> Workflow:
    """`workflow` is a name or a path in `files`. Raises InvalidArgument, listing what is wrong.

    `provider` and `model` replace the choice of every model node. `node_models` replaces `model`
    for some top-level nodes, by id, and for their bodies. `first_release` is for a run that the
    first release started: it loads as it did then, and its nodes keep their digests.
    """
    load = _start(files, workflow, provider, model, first_release)
    load.node_models = node_models or {}
    return _build(load)


def list_models(
    files: Mapping[str, str], workflow: str, *, provider: str = "", model: str = ""
) -> list[ModelUse]:
    """What each model node would call, those of groups and sub-workflows included."""
    load = _start(files, workflow, provider, model)
    _build(load)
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


def _start(
    files: Mapping[str, str], workflow: str, provider: str, model: str, first_release: bool = False
) -> Load:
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
    config = merge_configs(
        read_config(path, texts[path], first_release) for path in configs if path in texts
    )
    bundle = Bundle(texts, config)
    if not workflow and len(texts) == 1:
        (workflow,) = texts
    try:
        path = workflow if workflow in texts else bundle.workflow(workflow)
    except NotFound as error:
        raise InvalidArgument(str(error)) from None
    return Load(bundle, bundle.document(path), Asked(provider, model), first_release, _build)


def _build(load: Load) -> Workflow:
    document, keys, problems = load.document, load.document.keys, load.problems
    problems.add_once(document.problems)
    if keys.container and keys.container.enabled:
        problems.refuse(
            document.location.at("container"), Unsupported("`container` is not supported")
        )
    elif load.bundle.config.container.enabled and not keys.container:
        problems.refuse_ignored(
            document.location,
            "config.yaml enables `container`, which is not supported; "
            "to run without one, give the workflow `container: {enabled: false}`",
        )
    # With nodes missing, whatever names them would be reported too.
    problems.raise_errors(load.bundle.files)
    try:
        plan = load.planner.plan(document.nodes, top_frame(document))
        graph = build_graph(load, plan).graph
    except TooLarge as limit:
        raise InvalidArgument(
            f"{document.file}: with its includes and groups it has over {limit}"
        ) from None
    _check_top_level(load, plan)
    problems.raise_errors(load.bundle.files)
    returns = plan.members.producers.get(keys.returns)
    return Workflow(
        name=keys.name.strip(),
        graph=graph,
        bind_inputs=partial(inputs.bind_inputs, keys.name, keys.inputs),
        inputs=inputs.described(keys.inputs),
        settings=load.bundle.config.settings(),
        description=keys.description.strip(),
        result_nodes=(returns.node_id,) if returns else plan.members.sinks(),
        outcome_field=keys.outcome_field,
        budget=(keys.budget or BudgetKeys()).limits(),
        max_work_units=keys.max_work_units,
        max_parallel=keys.max_parallel,
        worktree=load.worktree,
        mutates_checkout=keys.mutates_checkout,
        container=(keys.container or ContainerKeys()).asked(),
        work_nodes=load.work_nodes,
        evidence_required=bool(keys.evidence_policy and keys.evidence_policy.required),
        providers=frozenset(use.provider for use in load.models),
        warnings=load.bundle.config.warnings + problems.warning_lines(load.bundle.files),
    )


def _check_top_level(load: Load, plan: Plan) -> None:
    keys, location = load.document.keys, load.document.location
    check_returns(plan.members, load.problems)
    if keys.outcome_field:
        returns = plan.members.producers.get(keys.returns)
        node = plan.nodes.get(returns.node_id) if returns else None
        schema = node.spec.output_schema if node else None
        if not requires_boolean(schema, keys.outcome_field):
            load.problems.error(
                location.at("outcome_field"),
                "`outcome_field` must name a required boolean "
                "in the `output_format` of the `returns` node",
            )
    # With model nodes, each of them reports it.
    if keys.provider and not load.override.provider and not load.problems.errors:
        try:
            _check_provider(keys.provider)
        except InvalidArgument as error:
            load.problems.refuse(location.at("provider"), error)


def _check_provider(name: str) -> None:
    from executor_service.workflows.models import check_provider_is_known

    check_provider_is_known(name)
