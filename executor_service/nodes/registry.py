"""The kinds of node, by the key that selects each."""

from functools import cache
from importlib import import_module
from typing import Any

from executor_service.nodes.kind import NodeKind

# Each is a module of this package with a `KIND`, imported when a workflow first uses it.
KIND_NAMES = (
    "approval",
    "bash",
    "call",
    "cancel",
    "command",
    "include",
    "loop",
    "loop_group",
    "prompt",
    "script",
    "wait",
    "workflow",
)


@cache
def kind_named(name: str) -> NodeKind[Any]:
    kind: NodeKind[Any] = import_module(f"executor_service.nodes.{name}").KIND
    return kind
