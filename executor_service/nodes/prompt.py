"""`prompt`: one agent call, with its text in the workflow."""

from executor_service.expressions.templates import parse_template
from executor_service.graph.model import Work
from executor_service.nodes.keys import Text
from executor_service.nodes.kind import NodeKind, Site
from executor_service.nodes.model_call import model_needs, single_call
from executor_service.nodes.model_keys import SingleCallKeys


class PromptKeys(SingleCallKeys, kw_only=True):
    """One agent call, tools included."""

    prompt: Text


def build(keys: PromptKeys, site: Site) -> Work:
    return single_call(keys, site.reads(parse_template(keys.prompt, site.scope)), site)


KIND = NodeKind(
    PromptKeys,
    build,
    needs=model_needs,
    output_schema=lambda keys: keys.output_format,
    gives_prose=True,
)
