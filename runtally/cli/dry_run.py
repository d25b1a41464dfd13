"""What a run would do, worked out on this machine without starting it."""

from collections.abc import Mapping

from msgspec.structs import asdict

from executor_service.graph.model import Node, Workflow
from executor_service.providers import check_available
from executor_service.workflows.load import ModelUse
from executor_service.workflows.loader import list_models, load_workflow
from runtally.cli.output import emit, emit_json, warn
from runtally.client import budget_limit
from runtally.client.connections import service_addresses
from runtally.reports.budgets import limit_in_words
from runtally.reports.plain_text import aligned, one_line
from runtally_api.accounting.v1.budgets_pb2 import Limit
from runtally_api.executor.v1.executor_pb2 import WorkflowFiles
from service_kit.errors import FailedPrecondition


def print_plan(
    source: WorkflowFiles,
    inputs: Mapping[str, str],
    given_budget: Limit | None,
    provider: str,
    model: str,
    as_json: bool,
) -> None:
    workflow = load_workflow(source.files, source.workflow, provider=provider, model=model)
    bound = workflow.bind_inputs(inputs)
    budget = budget_limit(workflow.budget.max_cost_usd, workflow.budget.max_tokens) or Limit()
    budget.MergeFrom(given_budget or Limit())
    warnings = [*workflow.warnings, *_missing_providers(workflow)]
    for warning in warnings:
        warn(warning)
    nodes = sorted(workflow.graph.nodes.values(), key=lambda node: node.layer)
    models = list_models(source.files, source.workflow, provider=provider, model=model)
    if as_json:
        max_tokens = budget.max_tokens if budget.HasField("max_tokens") else None
        emit_json(
            {
                "workflow": workflow.name,
                "inputs": bound,
                "budget": {"max_cost_usd": budget.max_cost_usd or None, "max_tokens": max_tokens},
                "models": [asdict(use) for use in models],
                "nodes": {node.id: _node_json(node) for node in nodes},
                "warnings": warnings,
            }
        )
        return
    facts = [
        *((f"Input {name}", one_line(str(value), 60)) for name, value in bound.items()),
        ("Budget", limit_in_words(budget) or "none"),
    ]
    graph = aligned([("STEP", "NODE", "KIND", "RUNS"), *map(_node_row, nodes)])
    calls = aligned([("NODE", "PROVIDER", "MODEL"), *(_model_row(use, workflow) for use in models)])
    heading = one_line(f"Dry run of {workflow.name}: nothing was run or spent.")
    emit(
        "\n".join(
            [
                heading,
                "",
                *graph,
                "",
                *(calls if models else ["No model calls."]),
                "",
                *aligned(facts),
            ]
        )
    )


def _missing_providers(workflow: Workflow) -> list[str]:
    if service_addresses():
        return []
    missing = []
    for name in sorted(workflow.providers):
        try:
            check_available(name)
        except FailedPrecondition as error:
            missing.append(str(error))
    return missing


def _model_row(use: ModelUse, workflow: Workflow) -> tuple[str, ...]:
    node = use.node if use.workflow == workflow.name else f"{use.node} in {use.workflow}"
    effort = use.effort and f", {use.effort} effort"
    return node, use.provider, (use.model or "the provider's default") + effort


def _node_json(node: Node) -> dict[str, object]:
    return {
        "kind": node.kind,
        "depends_on": list(node.depends_on),
        "conditional": node.when is not None,
        "superseded_by": [entry.check for entry in node.superseded_by],
    }


def _node_row(node: Node) -> tuple[str, ...]:
    conditions = [f"after {', '.join(node.depends_on)}" if node.depends_on else "at once"]
    if node.when:
        conditions.append("on a condition")
    if node.superseded_by:
        conditions.append(f"superseded by {', '.join(one.check for one in node.superseded_by)}")
    return str(node.layer + 1), node.id, node.kind, "; ".join(conditions)
