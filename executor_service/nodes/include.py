"""`include`: another workflow's nodes, which the loader copies into this graph."""

from typing import Any

import msgspec

from executor_service.nodes.keys import NodeKeys, Text
from executor_service.nodes.kind import Need, NodeKind


class IncludeKeys(NodeKeys, kw_only=True):
    """Copies another workflow's nodes in, as ID__NODE."""

    include: Text
    with_: dict[str, Any] = msgspec.field(name="with", default_factory=dict)


KIND = NodeKind(
    IncludeKeys,
    build=None,
    needs=lambda keys: [Need("block", keys.include)],
    refused=dict.fromkeys(
        ("input", "isolation", "fan_out", "mutates_checkout", "superseded_by"),
        "an include starts no run of its own; use a `workflow` node",
    ),
    ignored=("always_run", "output_type", "on_uncertain"),
)
