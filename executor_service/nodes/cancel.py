"""`cancel`: ends the run."""

from executor_service.expressions.templates import parse_template
from executor_service.graph.model import Control, Director, Step
from executor_service.graph.outcomes import Cancelled
from executor_service.nodes.keys import NodeKeys, Text
from executor_service.nodes.kind import NodeKind, Site


class CancelKeys(NodeKeys, kw_only=True):
    """Cancels the run, for this reason."""

    cancel: Text


def build(keys: CancelKeys, site: Site) -> Control:
    reason = site.reads(parse_template(keys.cancel, site.scope))

    async def run(step: Step, _: Director) -> Cancelled:
        return Cancelled(reason.render(step))

    return Control(run)


KIND = NodeKind(CancelKeys, build, barrier=True)
