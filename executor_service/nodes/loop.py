"""`loop`: repeats one agent call."""

from typing import Annotated

from msgspec import Meta

from executor_service.expressions.templates import Template, parse_template
from executor_service.graph.model import Attempt, Control, Director, Step
from executor_service.graph.outcomes import Completed
from executor_service.nodes import gates
from executor_service.nodes.keys import RetryKeys, Text, retry_policy
from executor_service.nodes.kind import NodeKind, Site
from executor_service.nodes.model_call import MODEL_RETRY, ModelCall, Tried, model_needs
from executor_service.nodes.model_keys import ModelKeys
from executor_service.nodes.programs import DEFAULT_TIMEOUT_MS
from executor_service.nodes.repetition import Iteration, Repetition, RepetitionKeys
from executor_service.nodes.schemas import requires_boolean
from executor_service.nodes.sessions import Session
from service_kit.errors import InvalidArgument

_SESSION_ID = "loop session"


class LoopSettings(RepetitionKeys, kw_only=True):
    prompt: Text | None = None
    command: Text | None = None
    until_field: str = ""


class IterationRetryKeys(RetryKeys, kw_only=True):
    """Extra tries of an iteration's call. The delay doubles each time."""

    delay_ms: Annotated[float, Meta(ge=0, le=60_000)] = 3000


class LoopKeys(ModelKeys, kw_only=True):
    """Repeats one agent call until it signals, or a check passes."""

    loop: LoopSettings
    retry: IterationRetryKeys | None = None


def build(keys: LoopKeys, site: Site) -> Control:
    loop = keys.loop
    if loop.until_field and not requires_boolean(keys.output_format, loop.until_field):
        raise InvalidArgument("`until_field` must name a required boolean of `output_format`")
    call = ModelCall(keys, _prompt(loop, site), site)

    async def make_call(step: Step, attempt: Attempt) -> Tried:
        return await call.make(step, attempt, str(step.variables[_SESSION_ID]))

    body = site.helper("", "loop", call.work(make_call, retry_policy(keys.retry, MODEL_RETRY)))

    async def iterate(
        _: Step, director: Director, number: int, last: Iteration, variables: dict[str, object]
    ) -> Iteration | gates.Halt:
        session = {_SESSION_ID: last.session.id if last.session else ""}
        result = await gates.run_helper(director, body, number, variables | session)
        if not isinstance(result, Completed):
            return result
        return Iteration(result, Session(call.choice.provider, result.session_id))

    # `timeout` is first of all for the call, so a short one takes no time from the check.
    check_ms = max(keys.timeout or 0, DEFAULT_TIMEOUT_MS)
    return Control(Repetition(loop, iterate, site, site, check_ms, loop.until_field).run)


def _prompt(loop: LoopSettings, site: Site) -> Template:
    if loop.prompt and not loop.command:
        return site.reads(parse_template(loop.prompt, site.scope))
    if loop.command and not loop.prompt:
        return site.command(loop.command, site.scope)
    raise InvalidArgument("a loop needs either `prompt` or `command`")


KIND = NodeKind(
    LoopKeys,
    build,
    needs=lambda keys: model_needs(keys, keys.loop.command),
    output_schema=lambda keys: keys.output_format,
    gives_prose=True,
)
