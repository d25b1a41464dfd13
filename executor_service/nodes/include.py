"""`include`: another workflow's nodes, copied into this graph or run once for each item."""

from collections.abc import Mapping
from typing import Any

import msgspec

from executor_service.expressions.bindings import StepVariable
from executor_service.graph.model import Control, Director, Step
from executor_service.graph.outcomes import (
    Completed,
    Ended,
    Failed,
    Outcome,
    Stopped,
    StopReason,
    failure_of,
)
from executor_service.nodes.fan_out import FanOutKeys, ItemResult, Unfinished, fan_out, read_items
from executor_service.nodes.keys import NodeKeys, Text
from executor_service.nodes.kind import Need, NodeKind, Site
from executor_service.nodes.sessions import CARRIED_SESSION
from service_kit.errors import InvalidArgument


class IncludeKeys(NodeKeys, kw_only=True):
    """Copies another workflow's nodes in, as ID__NODE."""

    include: Text
    with_: dict[str, Any] = msgspec.field(name="with", default_factory=dict)
    fan_out: FanOutKeys | None = None


def build(keys: IncludeKeys, site: Site) -> Control:
    """Only one with `fan_out` is built. The loader replaces any other with the block's nodes."""
    many = keys.fan_out
    if not (many and many.as_):
        raise InvalidArgument("`fan_out` on an include needs `as`, the input that takes the item")
    items_in = read_items(many, [*keys.with_], site)
    item_key = f"item of {site.ledger_id}"
    block, result_node = site.block({many.as_: StepVariable(item_key)})

    async def run(step: Step, director: Director) -> Outcome:
        async def run_item(index: int, item: object) -> ItemResult:
            variables = {item_key: item, CARRIED_SESSION: None}
            outcomes = await director.run_body(block, index + 1, variables)
            if not isinstance(outcomes, Mapping):
                return outcomes
            return _result(index + 1, {name: outcomes[name] for name in block.nodes}, result_node)

        return await fan_out(many, items_in(step), run_item, "items")

    return Control(run)


def _result(number: int, outcomes: Mapping[str, Ended], result_node: str) -> ItemResult:
    for outcome in outcomes.values():
        # It is not the item's failure, so no join may pass over it.
        if isinstance(outcome, Stopped) and outcome.reason is StopReason.BUDGET:
            return Failed(f"item {number}: {outcome.detail}")
    for name, outcome in outcomes.items():
        if (failure := failure_of(outcome)) is not None:
            error = f"node {name} failed: {failure}"
            return Unfinished("failed", error, f"in item {number}, {error}")
    result = outcomes[result_node]
    return result if isinstance(result, Completed) else Completed("")


KIND = NodeKind(
    IncludeKeys,
    build,
    needs=lambda keys: [Need("block", keys.include)],
    refused=dict.fromkeys(
        ("input", "isolation", "mutates_checkout", "superseded_by"),
        "an include starts no run of its own; use a `workflow` node",
    ),
    ignored=("always_run", "output_type", "on_uncertain"),
)
