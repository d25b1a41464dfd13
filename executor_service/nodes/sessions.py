"""Which provider session a model node goes on from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from msgspec import Struct

from executor_service.graph.outcomes import Completed, Ended

# The key in `Step.variables` under which a group passes on its last iteration's session, or None.
CARRIED_SESSION = "carried session"


class Session(Struct, frozen=True):
    provider: str
    id: str


class Lineage(Struct, frozen=True, eq=False):
    """Model nodes that are each alone in their layer, the latest first.

    It ends in None at a layer of several nodes, and in BEFORE_THE_GRAPH if there is no such layer.
    """

    node_id: str
    provider: str
    earlier: Lineage | None


BEFORE_THE_GRAPH = Lineage("", "", None)


def latest_session(
    lineage: Lineage | None, outcomes: Mapping[str, Ended], variables: Mapping[str, object]
) -> Session | None:
    while lineage is not None:
        if lineage is BEFORE_THE_GRAPH:
            return cast("Session | None", variables.get(CARRIED_SESSION))
        outcome = outcomes.get(lineage.node_id)
        if isinstance(outcome, Completed):
            return Session(lineage.provider, outcome.session_id) if outcome.session_id else None
        lineage = lineage.earlier
    return None
