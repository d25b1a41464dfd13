"""`context.resume` in a group, naming a node outside it."""

from collections import ChainMap
from collections.abc import Mapping
from typing import cast

from msgspec.structs import replace

from executor_service.graph.model import Attempt, Step, Work
from executor_service.graph.outcomes import Completed, Ended, Failed, Stopped

# The key in `Step.variables` under which a group passes on each node's latest completed outcome.
LATEST_COMPLETED = "latest completed"


def on_its_own_branch(work: Work, node_id: str, source: str) -> Work:
    """The first call goes on from the source's session, and each later one from the one before."""

    async def run(step: Step, attempt: Attempt) -> Completed | Failed | Stopped:
        latest = cast("Mapping[str, Completed]", step.variables.get(LATEST_COMPLETED, {}))
        origin = step.outcomes.get(source)
        if node_id in latest and isinstance(origin, Completed):
            branch: dict[str, Ended] = {
                source: replace(origin, session_id=latest[node_id].session_id)
            }
            step = replace(step, outcomes=ChainMap(branch, step.outcomes))  # type: ignore[arg-type]
        return await work.run(step, attempt)

    return replace(work, run=run)
