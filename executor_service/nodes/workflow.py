"""`workflow`: runs another workflow as a child run, once or for each item of a list."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from executor_service.expressions.json_values import text_of
from executor_service.expressions.templates import parse_template
from executor_service.graph.model import ChildEnded, ChildRequest, Control, Director, Step
from executor_service.graph.outcomes import Completed, Failed, Outcome, Paused
from executor_service.nodes.fan_out import FanOutKeys, ItemResult, Unfinished, fan_out, read_items
from executor_service.nodes.inputs import check_input_names, parse_with
from executor_service.nodes.keys import NodeKeys, Text
from executor_service.nodes.kind import Need, NodeKind, Site
from service_kit.errors import InvalidArgument, RuntallyError


class SubRunKeys(NodeKeys, kw_only=True):
    """Runs another workflow as a child run."""

    workflow: Text
    input: str | None = None
    with_: dict[str, Any] | None = msgspec.field(name="with", default=None)
    isolation: Literal["inherit", "worktree"] = "inherit"
    fan_out: FanOutKeys | None = None
    output_format: dict[str, Any] | None = None


def build(keys: SubRunKeys, site: Site) -> Control:
    if keys.input is not None and keys.with_ is not None:
        raise InvalidArgument("give the child either `input` or `with`, not both")
    message = site.reads(parse_template(keys.input or "", site.scope))
    given = parse_with(keys.with_ or {}, site.scope)
    bindings = {name: site.reads(binding) for name, binding in given.items()}

    def request(step: Step) -> ChildRequest:
        inputs = {name: binding.value(step) for name, binding in bindings.items()}
        own_worktree = keys.isolation == "worktree"
        return ChildRequest(keys.workflow, message.render(step), inputs, own_worktree=own_worktree)

    async def run_one(step: Step, director: Director) -> Outcome:
        child = await director.run_child(request(step))
        if isinstance(child, Paused):
            return child
        if child.status != "completed":
            return Failed(_failure(child))
        return Completed(child.result.output, child.result.structured)

    many = keys.fan_out
    if many is None:
        site.child(keys.workflow, bindings)
        return Control(run_one, survives_edits=True)

    items_in = read_items(many, [*bindings], site)
    names = [*bindings, many.as_] if many.as_ else [*bindings]
    check_input_names(names)
    site.child(keys.workflow, names)

    async def run_many(step: Step, director: Director) -> Outcome:
        return await _run_children(many, request(step), items_in(step), director)

    return Control(run_many, survives_edits=True)


async def _run_children(
    keys: FanOutKeys, shared: ChildRequest, items: Sequence[object], director: Director
) -> Outcome:
    mutates = bool(items) and (await director.load_child(shared.workflow)).mutates_checkout
    if mutates and not shared.own_worktree:
        # They would change one checkout, so they take turns.
        keys = msgspec.structs.replace(keys, max_parallel=1)

    async def run_item(index: int, item: object) -> ItemResult:
        inputs = {**shared.inputs, keys.as_: item} if keys.as_ else shared.inputs
        request = replace(shared, message=text_of(item), inputs=inputs, index=index)
        try:
            child = await director.run_child(request)
        except RuntallyError as error:
            return Failed(f"the child for item {index + 1} did not start: {error}")
        if isinstance(child, Paused):
            return child
        if child.status == "completed":
            return child.result
        return Unfinished(child.status, child.error, _failure(child))

    return await fan_out(keys, items, run_item, "children")


def _failure(child: ChildEnded) -> str:
    verb = "was cancelled" if child.status == "cancelled" else "failed"
    return f"child run {child.run_id} {verb}: {child.error}"


KIND = NodeKind(
    SubRunKeys,
    build,
    needs=lambda keys: [Need("workflow", keys.workflow)],
    output_schema=lambda keys: None if keys.fan_out else keys.output_format,
    refused={"retry": "`resume` goes on with a failed child; or put `retry` on the child's nodes"},
)
