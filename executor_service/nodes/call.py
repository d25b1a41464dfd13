"""`call`: a Python function, run inside the executor."""

from functools import partial
from typing import Any

import msgspec

from executor_service.functions.calling import call_function
from executor_service.graph.model import Work
from executor_service.nodes.inputs import bind_with
from executor_service.nodes.keys import Text, WorkKeys, retry_policy
from executor_service.nodes.kind import NodeKind, Site
from service_kit.errors import InvalidArgument


class CallKeys(WorkKeys, kw_only=True):
    """Calls `package.module:function` with a context. It returns text, a JSON value or None."""

    call: Text
    with_: dict[str, Any] = msgspec.field(name="with", default_factory=dict)


def build(keys: CallKeys, site: Site) -> Work:
    target = keys.call
    module, _, function = target.partition(":")
    if not all(map(str.isidentifier, f"{module}.{function}".split("."))):
        raise InvalidArgument(f"`call` must be written package.module:function, not {target!r}")
    site.reads_every_input()
    scope = site.scope.with_inputs(bind_with(keys.with_, site))
    return Work(partial(call_function, target, scope), retry_policy(keys.retry), keys.timeout)


KIND = NodeKind(CallKeys, build)
