"""One workflow file, read and checked by itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from executor_service.graph.model import Budget, Container
from executor_service.nodes.inputs import check_input_names
from executor_service.nodes.keys import NodeKeys, OnUncertain, Text
from executor_service.nodes.kind import Need, NodeKind
from executor_service.nodes.model_keys import ModelDefaults
from executor_service.nodes.registry import KIND_NAMES, kind_named
from executor_service.workflows.guards import is_guard
from executor_service.workflows.inputs import InputKeys, valid_declarations
from executor_service.workflows.limits import MAX_NODES
from executor_service.workflows.problems import Location, Problems
from executor_service.workflows.shapes import (
    check_inner_keys,
    convert,
    key_names,
    parse_mapping,
    without_bad_values,
)
from service_kit.errors import InvalidArgument

DEFAULT_MAX_PARALLEL = 16

_KIND_KEYS = frozenset(KIND_NAMES)
_TRIMMED_KEYS = _KIND_KEYS | {"id", "mcp", "provider", "returns", "outcome_field"}
# Ignoring one of these would run the node once, or in the wrong checkout.
_SUB_RUN_KEYS = ("isolation", "fan_out")
# A bad value for one of these top-level keys is left out, and the rest of the file is read.
_FORGIVEN_KEYS = (key_names(ModelDefaults) - {"sandbox"}) | {
    *("description", "inputs", "worktree", "mutates_checkout", "interactive", "tags", "requires"),
    "deprecated",
}
_LARGE_FILE_CHARACTERS = 64_000
_Dollars = Annotated[float, Meta(gt=0, le=1e12)]


class BudgetKeys(Struct, kw_only=True):
    """For the whole run, its resumes and its children."""

    max_cost_usd: _Dollars | None = None
    max_spend_usd: (
        Annotated[_Dollars, Meta(description="Another name for max_cost_usd.")] | None
    ) = None
    max_tokens: Annotated[int, Meta(gt=0, le=2**53)] | None = None
    max_work_units: (
        Annotated[int, Meta(gt=0, description="How many tries its nodes may start in all.")] | None
    ) = None

    def limits(self) -> Budget:
        costs = [Decimal(str(cost)) for cost in (self.max_cost_usd, self.max_spend_usd) if cost]
        return Budget(min(costs, default=None), self.max_tokens)


class WorktreeKeys(Struct, kw_only=True):
    """`enabled: false` always runs in the live checkout, and `true` never does."""

    enabled: bool | None = None


class EvidenceKeys(Struct, kw_only=True):
    """If required, the run fails unless it wrote $ARTIFACTS_DIR/evidence.json."""

    required: bool = False


class ResourceKeys(Struct, kw_only=True):
    """As in Kubernetes, such as `limits: {memory: 8Gi}`."""

    requests: dict[str, str | int | float] = {}
    limits: dict[str, str | int | float] = {}


class ContainerKeys(Struct, kw_only=True):
    """The run's pod, on Kubernetes. Archon's `enabled: true` is refused."""

    image: str = ""
    resources: ResourceKeys | None = None
    enabled: bool = False
    write_back: Literal["approve", "auto"] = "approve"

    def asked(self) -> Container:
        resources = self.resources or ResourceKeys()
        requests, limits = (
            {name: str(amount) for name, amount in amounts.items()}
            for amounts in (resources.requests, resources.limits)
        )
        return Container(self.image.strip(), requests, limits)


class DeprecationKeys(Struct, kw_only=True):
    """Every run begins with this warning."""

    message: Text


class WorkflowKeys(ModelDefaults, kw_only=True):
    """A runtally workflow."""

    name: Text
    description: str = ""
    nodes: Annotated[list[Any], Meta(min_length=1)]
    inputs: dict[str, InputKeys | None] | None = None
    returns: str = ""
    outcome_field: str = ""
    budget: BudgetKeys | None = None
    max_parallel: Annotated[int, Meta(ge=1, le=MAX_NODES)] = DEFAULT_MAX_PARALLEL
    on_uncertain: OnUncertain = "pause"
    worktree: WorktreeKeys | None = None
    mutates_checkout: bool = True
    evidence_policy: EvidenceKeys | None = None
    container: ContainerKeys | None = None
    interactive: bool = False
    tags: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    deprecated: DeprecationKeys | None = None

    @property
    def max_work_units(self) -> int | None:
        return self.budget.max_work_units if self.budget else None


class NodeSpec(Struct):
    kind_name: str
    kind: NodeKind[Any]
    keys: NodeKeys
    raw: Mapping[str, Any]
    location: Location
    body: Sequence[NodeSpec] = ()

    @property
    def output_schema(self) -> Mapping[str, object] | None:
        return self.kind.output_schema(self.keys)


class Document(Struct, frozen=True):
    file: str
    keys: WorkflowKeys
    nodes: Sequence[NodeSpec]
    problems: Problems

    @property
    def location(self) -> Location:
        return Location(self.file)

    def needs(self) -> Iterator[Need]:
        specs = list(self.nodes)
        for spec in specs:
            specs += spec.body
            yield from spec.kind.needs(spec.keys)


def read_document(file: str, text: str) -> Document:
    """Raises InvalidArgument only if the file cannot be read at all; else see `problems`.

    The result is shared with later callers: a client and its embedded executor read the same
    files, and so does each run of a workflow.
    """
    return (_read_large if len(text) > _LARGE_FILE_CHARACTERS else _read_small)(file, text)


def _read(file: str, text: str) -> Document:
    location, problems = Location(file), Problems()
    raw = _trimmed(parse_mapping(file, text, problems))
    if isinstance(raw.get("inputs"), dict):
        raw["inputs"] = valid_declarations(raw["inputs"], location.at("inputs"), problems)
    raw = without_bad_values(raw, WorkflowKeys, _FORGIVEN_KEYS, location, problems)
    nodes = raw.get("nodes")
    if "steps" in raw and nodes is None:
        problems.error(
            location.at("steps"), "`steps` is not supported; use `nodes` with `depends_on`"
        )
        keys = None
    else:
        keys = convert(raw, WorkflowKeys, location, problems)
    if keys is None:
        keys = WorkflowKeys(name=file, nodes=[])
    else:
        check_inner_keys(keys, raw, location, problems)
        if "\0" in keys.name:
            problems.error(location.at("name"), "`name` cannot hold a NUL character")
    # `github` asks for the account of one of a server's users. Nodes here have the executor's.
    if set(keys.requires) - {"github"}:
        problems.refuse_ignored(
            location.at("requires"), "`requires` cannot be checked; test for it in a first node"
        )
    if keys.deprecated:
        notice = f"workflow {keys.name} is deprecated: {keys.deprecated.message.strip()}"
        problems.warn(location.at("deprecated"), notice)
    for key in raw:
        if key not in key_names(WorkflowKeys):
            _report_stray_key(key, WorkflowKeys, "a whole workflow", location, problems)
    try:
        check_input_names(keys.inputs or ())
    except InvalidArgument as error:
        problems.refuse(location.at("inputs"), error)
    specs = _read_nodes(nodes, location.at("nodes"), problems) if isinstance(nodes, list) else []
    return Document(file, keys, specs, problems)


_read_small = lru_cache(maxsize=64)(_read)
_read_large = lru_cache(maxsize=2)(_read)


def _trimmed(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A name or body may be written as a block scalar, which ends in a newline."""
    return {
        key: value.strip() if type(value) is str and key in _TRIMMED_KEYS else value
        for key, value in raw.items()
    }


def _read_nodes(nodes: Sequence[Any], location: Location, problems: Problems) -> list[NodeSpec]:
    if len(nodes) > MAX_NODES:
        problems.error(location, f"a workflow may have at most {MAX_NODES:,} nodes")
        return []
    specs = []
    for index, raw in enumerate(nodes):
        if not isinstance(raw, dict):
            problems.error(location.at(index), "a node must be a mapping with an `id` and a kind")
            continue
        node_location = Location(location.file, (*location.path, index), str(raw.get("id", "")))
        try:
            if spec := _read_node(_trimmed(raw), node_location, problems):
                specs.append(spec)
        except InvalidArgument as error:
            problems.refuse(node_location, error)
    return specs


def _kind_name(raw: Mapping[str, Any]) -> str:
    names = _KIND_KEYS.intersection(raw)
    if len(names) > 1:
        names = frozenset(name for name in names if raw[name] != "") or names
    if len(names) == 1:
        return next(iter(names))
    if names:
        raise InvalidArgument(f"it has more than one kind: {' and '.join(sorted(names))}")
    strays = ", ".join(f"`{key}`" for key in raw if key not in key_names(NodeKeys))
    found = f" (found {strays})" if strays else ""
    raise InvalidArgument(f"it has no kind{found}; give it one of {', '.join(KIND_NAMES)}")


def _read_node(raw: dict[str, Any], location: Location, problems: Problems) -> NodeSpec | None:
    name = _kind_name(raw)
    kind = kind_named(name)
    known = key_names(kind.keys)
    if not known.issuperset(raw):
        for key in raw:
            if key in kind.refused:
                problems.error(location.at(key), f"`{key}` is refused here: {kind.refused[key]}")
            elif key in _SUB_RUN_KEYS and key not in known:
                problems.error(location.at(key), f"`{key}` belongs on a `workflow` node")
            elif key not in known:
                _report_stray_key(key, kind.keys, f"a {name} node", location, problems)
    # With `fan_out`, an include stays in the graph as a node like any other.
    for key in () if "fan_out" in raw else kind.ignored:
        if key in raw:
            _report_idle_key(key, "this kind of node", location, problems)
    if raw.get("when", "") is None:
        problems.error(location.at("when"), "`when` is empty; give a condition or remove it")
    keys = convert(raw, kind.keys, location, problems)
    if keys is None:
        return None
    if dict in map(type, raw.values()) or "superseded_by" in raw:
        check_inner_keys(keys, raw, location, problems)
    spec = NodeSpec(name, kind, keys, raw, location)
    if kind.has_body:
        spec.body = _read_nodes(raw[name]["nodes"], location.at(name, "nodes"), problems)
    return spec


def _report_stray_key(
    key: str, shape: type[Struct], holder: str, location: Location, problems: Problems
) -> None:
    homes = [name for name in KIND_NAMES if key in key_names(kind_named(name).keys)]
    if key == "timeout":
        homes.remove("approval")
    if homes:
        home = "a node" if key in key_names(NodeKeys) else f"{', '.join(homes)} nodes"
    elif key in key_names(WorkflowKeys):
        home = "the workflow"
    else:
        problems.unknown_key(location, key, key_names(shape))
        return
    _report_idle_key(key, f"{holder}; it belongs on {home}", location, problems)


def _report_idle_key(key: str, where: str, location: Location, problems: Problems) -> None:
    if is_guard(key):
        problems.refuse_ignored(location.at(key), f"`{key}` would do nothing on {where}")
    else:
        problems.warn(location.at(key), f"`{key}` is ignored on {where}")
