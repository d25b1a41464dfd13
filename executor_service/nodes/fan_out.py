"""`fan_out`: something is run once for each item of a list, and the results make a list again."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from executor_service.expressions.bindings import items_of, parse_binding
from executor_service.expressions.json_values import compact_json
from executor_service.graph.joins import most_urgent
from executor_service.graph.model import Step
from executor_service.graph.outcomes import Cancelled, Completed, Failed, Outcome, Paused
from executor_service.nodes.keys import MAX_FAN_OUT_ITEMS, Text
from executor_service.nodes.kind import Site
from service_kit.errors import InvalidArgument


class FanOutKeys(Struct, kw_only=True):
    """Runs it once for each item of a JSON array."""

    items: Text
    as_: Text | None = msgspec.field(name="as", default=None)
    max_parallel: Annotated[int, Meta(ge=1)] | Literal["all"] = 5
    join: Literal["all_done", "all_success"] = "all_done"


class Unfinished(Struct, frozen=True):
    """An item that ran and did not complete. `join` says whether that fails the node."""

    # "failed" or "cancelled".
    status: str
    error: str
    # For the node's own error.
    description: str


# Failed is the node's own failure, under any join.
ItemResult = Completed | Unfinished | Failed | Paused | Cancelled


def read_items(
    keys: FanOutKeys, given: Sequence[str], site: Site
) -> Callable[[Step], Sequence[object]]:
    """`given` names the inputs under `with`."""
    if keys.as_ in given:
        raise InvalidArgument(f"`{keys.as_}` is given by both `fan_out.as` and `with`")
    binding = site.reads(parse_binding(keys.items, site.scope), ancestors=True)

    def items(step: Step) -> Sequence[object]:
        found = items_of(binding, step)
        if len(found) > MAX_FAN_OUT_ITEMS:
            raise InvalidArgument(
                f"fan_out has {len(found):,} items; the limit is {MAX_FAN_OUT_ITEMS:,}"
            )
        return found

    return items


async def fan_out(
    keys: FanOutKeys,
    items: Sequence[object],
    run_item: Callable[[int, object], Awaitable[ItemResult]],
    plural: str,
) -> Outcome:
    """An item that pauses keeps its place among those that may run at once."""
    results: dict[int, ItemResult] = {}
    pending = list(enumerate(items))[::-1]

    async def work() -> None:
        while pending:
            index, item = pending.pop()
            result = results[index] = await run_item(index, item)
            if isinstance(result, Cancelled):
                pending.clear()
            if not isinstance(result, Completed | Unfinished):
                return

    at_once = len(items) if keys.max_parallel == "all" else min(keys.max_parallel, len(items))
    async with asyncio.TaskGroup() as workers:
        for _ in range(at_once):
            workers.create_task(work())
    return _join(keys, [results[index] for index in sorted(results)], plural)


def _join(keys: FanOutKeys, results: Sequence[ItemResult], plural: str) -> Outcome:
    if halts := [result for result in results if isinstance(result, Paused | Cancelled)]:
        return most_urgent(halts)
    if failures := [result for result in results if isinstance(result, Failed)]:
        return failures[0]
    unfinished = [result for result in results if isinstance(result, Unfinished)]
    if unfinished and keys.join == "all_success":
        count = f"{len(unfinished)} of {len(results)} {plural} did not complete"
        return Failed(f"{count}; {unfinished[0].description}")
    ended = [result for result in results if isinstance(result, Completed | Unfinished)]
    return Completed(f"[{','.join(map(_element, ended))}]", structured=True)


def _element(result: Completed | Unfinished) -> str:
    if isinstance(result, Unfinished):
        return compact_json({"archon_failed": True, "error": result.error, "status": result.status})
    return result.output if result.structured else compact_json(result.output)
