"""`loop_group`: repeats a graph."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from executor_service.expressions.references import LOOP_PREV, LOOP_PREV_OUTPUT
from executor_service.graph.joins import first_result
from executor_service.graph.model import Control, Director, Step
from executor_service.graph.outcomes import Completed, Failed, failure_of
from executor_service.nodes import gates
from executor_service.nodes.keys import Milliseconds, ModelName, NodeKeys, Text
from executor_service.nodes.kind import NodeKind, Site
from executor_service.nodes.own_branch import LATEST_COMPLETED
from executor_service.nodes.programs import DEFAULT_TIMEOUT_MS
from executor_service.nodes.repetition import Iteration, Repetition, RepetitionKeys
from executor_service.nodes.sessions import CARRIED_SESSION, latest_session
from service_kit.errors import InvalidArgument


class GroupSettings(RepetitionKeys, kw_only=True):
    nodes: Annotated[list[Any], Meta(min_length=1)]


class LoopGroupKeys(NodeKeys, kw_only=True):
    """Repeats a graph. `provider` and `model` are for its nodes, and `timeout` for `until_bash`."""

    loop_group: GroupSettings
    provider: Text | None = None
    model: ModelName | None = None
    timeout: Milliseconds | None = None


def build(keys: LoopGroupKeys, site: Site) -> Control:
    body = site.body(keys.provider, keys.model)
    for node in body.graph.nodes.values():
        if node.kind == "workflow":
            raise InvalidArgument(f"a group cannot hold `{node.id}`, which is a `workflow` node")
    if keys.timeout and not keys.loop_group.until_bash:
        site.refuse_ignored("`timeout` on a group limits only its `until_bash`, and it has none")

    async def iterate(
        step: Step, director: Director, number: int, last: Iteration, variables: dict[str, object]
    ) -> Iteration | gates.Halt:
        enclosing = step.variables.get(LOOP_PREV, {})
        # Into the caller's own mapping, since `until_bash` reads it too.
        variables[LOOP_PREV] = ChainMap(last.outcomes, enclosing)  # type: ignore[arg-type]
        variables[CARRIED_SESSION] = last.session
        variables[LATEST_COMPLETED] = last.latest_completed
        outcomes = await director.run_body(body.graph, number, variables | {LOOP_PREV_OUTPUT: ""})
        if not isinstance(outcomes, Mapping):
            return outcomes
        for name in body.graph.nodes:
            if name in outcomes and (error := failure_of(outcomes[name])) is not None:
                return Failed(f"node {name} failed: {error}")
        _, result = first_result(body.results, outcomes)
        completed = {name: each for name, each in outcomes.items() if isinstance(each, Completed)}
        answered = any(name in completed for name in body.last_questions)
        session = latest_session(body.lineage, outcomes, variables)
        return Iteration(
            result, session, outcomes, {**last.latest_completed, **completed}, answered
        )

    check_ms = keys.timeout or DEFAULT_TIMEOUT_MS
    return Control(Repetition(keys.loop_group, iterate, site, body.after, check_ms).run)


KIND = NodeKind(
    LoopGroupKeys,
    build,
    gives_prose=True,
    refused={"retry": "a group is not tried again as a whole; put `retry` on its nodes"},
    has_body=True,
)
