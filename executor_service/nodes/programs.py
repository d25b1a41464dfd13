"""What `bash` and `script` share: their limits, and an output that must fit a schema."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from executor_service.expressions.json_values import NOT_JSON, compact_json, parse_json
from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Attempt, Step, Work
from executor_service.graph.outcomes import Completed, Failed
from executor_service.nodes.keys import Milliseconds, WorkKeys, retry_policy
from executor_service.nodes.schemas import check_schema
from service_kit.masking import mask_excerpt

if TYPE_CHECKING:
    from executor_service.processes.running import Finished

DEFAULT_TIMEOUT_MS = 120_000
_QUOTED_CHARACTERS = 200


class ProgramKeys(WorkKeys, kw_only=True):
    """The keys of a node that runs a program."""

    output_format: dict[str, Any] | None = None
    idle_timeout: Milliseconds | None = None
    on_timeout: Literal["fail", "skip"] = "fail"


def program_work(keys: ProgramKeys, start: Callable[[Step, Attempt], Awaitable[Finished]]) -> Work:
    schema = keys.output_format
    if schema is not None:
        check_schema(schema)

    async def run(step: Step, attempt: Attempt) -> Completed | Failed:
        outcome = (await start(step, attempt)).outcome()
        if schema is None or isinstance(outcome, Failed):
            return outcome
        return await asyncio.to_thread(_checked, outcome.output, schema)

    return Work(
        run,
        retry_policy(keys.retry),
        keys.timeout or DEFAULT_TIMEOUT_MS,
        keys.idle_timeout,
        skips_on_timeout=keys.on_timeout == "skip",
    )


def _checked(stdout: str, schema: Mapping[str, Any]) -> Completed | Failed:
    from executor_service.providers.replies import first_miss

    value = parse_json(stdout)
    if miss := "it is not one JSON value" if value is NOT_JSON else first_miss(value, schema):
        start = mask_excerpt(stdout[:_QUOTED_CHARACTERS])
        return Failed(
            f"stdout does not match output_format: {miss}; it begins {start!r}",
            FailureKind.BROKEN_PROMISE,
        )
    return Completed(compact_json(value), structured=True)
