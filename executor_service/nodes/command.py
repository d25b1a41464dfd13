"""`command`: one agent call, with its text in a file."""

from typing import Any

import msgspec

from executor_service.graph.model import Work
from executor_service.nodes.inputs import bind_with
from executor_service.nodes.keys import Text
from executor_service.nodes.kind import NodeKind, Site
from executor_service.nodes.model_call import model_needs, single_call
from executor_service.nodes.model_keys import SingleCallKeys


class CommandKeys(SingleCallKeys, kw_only=True):
    """One agent call, whose prompt is the file commands/NAME.md."""

    command: Text
    with_: dict[str, Any] = msgspec.field(name="with", default_factory=dict)


def build(keys: CommandKeys, site: Site) -> Work:
    scope = site.scope.with_inputs(bind_with(keys.with_, site))
    return single_call(keys, site.command(keys.command, scope), site)


KIND = NodeKind(
    CommandKeys,
    build,
    needs=lambda keys: model_needs(keys, keys.command),
    output_schema=lambda keys: keys.output_format,
    gives_prose=True,
)
