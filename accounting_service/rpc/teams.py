"""Keeps a caller of the role `run` to the runs and figures of its own team."""

from collections.abc import Iterable

from sqlalchemy import Connection

from accounting_service.ledger.runs import LABEL
from accounting_service.rpc.totals import find_trees
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest
from service_kit.errors import NotFound, PermissionDenied

_TEAM = f"{LABEL}team"


def check_visible(connection: Connection, run_ids: Iterable[str], team: str) -> None:
    """Another team's run is treated as one that does not exist."""
    for run_id, tree in find_trees(connection, run_ids).items():
        # A subagent's session may have been sent without a team, and its parent's with one.
        is_own = run_id in tree and tree[run_id].origin.team == team
        allowed = {team, ""} if is_own else {team}
        if any(run.origin.team not in allowed for run in tree.values()):
            raise NotFound(f"no events are recorded for run {run_id}")


def confine_spend(request: GetSpendRequest, team: str) -> None:
    asked = {each.value for each in request.where if each.key == _TEAM}
    if asked - {team}:
        raise PermissionDenied(f"this token sees only the spend of team {team}")
    request.where.add(key=_TEAM, value=team)
