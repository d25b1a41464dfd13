"""`workflow`: runs another workflow as a child run, once or for each item of a list."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from executor_service.expressions.bindings import items_of, parse_binding
from executor_service.expressions.json_values import compact_json, text_of
from executor_service.expressions.templates import parse_template
from executor_service.graph.joins import most_urgent
from executor_service.graph.model import ChildEnded, ChildRequest, Control, Director, Step
from executor_service.graph.outcomes import Completed, Failed, Outcome, Paused, PauseKind
from executor_service.nodes.inputs import check_input_names, parse_with
from executor_service.nodes.keys import MAX_FAN_OUT_ITEMS, NodeKeys, Text
from executor_service.nodes.kind import Need, NodeKind, Site
from service_kit.errors import InvalidArgument, RuntallyError


class FanOutKeys(Struct, kw_only=True):
    """Starts one child for each item of a JSON array."""

    items: Text
    as_: Text | None = msgspec.field(name="as", default=None)
    max_parallel: Annotated[int, Meta(ge=1)] = 5
    join: Literal["all_done", "all_success"] = "all_done"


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

    fan_out = keys.fan_out
    if fan_out is None:
        site.child(keys.workflow, bindings)
        return Control(run_one, survives_edits=True)

    if fan_out.as_ in bindings:
        raise InvalidArgument(f"`{fan_out.as_}` is given by both `fan_out.as` and `with`")
    names = [*bindings, fan_out.as_] if fan_out.as_ else [*bindings]
    check_input_names(names)
    site.child(keys.workflow, names)
    items = site.reads(parse_binding(fan_out.items, site.scope), ancestors=True)

    async def run_many(step: Step, director: Director) -> Outcome:
        return await _fan_out(fan_out, request(step), items_of(items, step), director)

    return Control(run_many, survives_edits=True)


async def _fan_out(
    keys: FanOutKeys, shared: ChildRequest, items: Sequence[object], director: Director
) -> Outcome:
    if len(items) > MAX_FAN_OUT_ITEMS:
        return Failed(f"fan_out has {len(items):,} items; the limit is {MAX_FAN_OUT_ITEMS:,}")
    at_once = min(keys.max_parallel, len(items))
    mutates = bool(items) and (await director.load_child(shared.workflow)).mutates_checkout
    if mutates and at_once > 1 and not shared.own_worktree:
        return Failed(
            f"children of {shared.workflow} would change one checkout at the same time; give it "
            "`mutates_checkout: false`, or set `isolation: worktree` or `max_parallel: 1`"
        )
    results: dict[int, ChildEnded | Paused | Failed] = {}
    pending = enumerate(items)

    async def work() -> None:
        for index, item in pending:
            inputs = {**shared.inputs, keys.as_: item} if keys.as_ else shared.inputs
            request = replace(shared, message=text_of(item), inputs=inputs, index=index)
            try:
                result = results[index] = await director.run_child(request)
            except RuntallyError as error:
                # No child ran, so this is the node's own failure under any join.
                results[index] = Failed(f"the child for item {index + 1} did not start: {error}")
                return
            if isinstance(result, Paused) and result.kind not in (PauseKind.GATE, PauseKind.WAIT):
                return

    async with asyncio.TaskGroup() as workers:
        for _ in range(at_once):
            workers.create_task(work())
    return _join(keys, [results[index] for index in sorted(results)])


def _join(keys: FanOutKeys, results: Sequence[ChildEnded | Paused | Failed]) -> Outcome:
    children = [result for result in results if isinstance(result, ChildEnded)]
    # Any pause but a person's gate pauses the parent too.
    if pauses := [each for each in results if isinstance(each, Paused) and each.gate is None]:
        return most_urgent(pauses)
    for result in results:
        if isinstance(result, Failed):
            return result
        if isinstance(result, Paused) and result.gate:
            return Failed(
                f"child run {result.gate.run_id} stopped at a gate, which a fan-out cannot wait "
                "for; put the gate before or after the fan-out"
            )
    unfinished = [child for child in children if child.status != "completed"]
    if unfinished and keys.join == "all_success":
        count = f"{len(unfinished)} of {len(children)} children did not complete"
        return Failed(f"{count}; {_failure(unfinished[0])}")
    return Completed(f"[{','.join(map(_element, children))}]", structured=True)


def _element(child: ChildEnded) -> str:
    if child.status != "completed":
        return compact_json({"archon_failed": True, "error": child.error, "status": child.status})
    return child.result.output if child.result.structured else compact_json(child.result.output)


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
