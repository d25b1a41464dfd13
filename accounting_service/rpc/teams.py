"""Keeps a caller of the role `run` to the runs and figures of its own team."""

from collections.abc import Iterable

from sqlalchemy import Connection

from accounting_service.ledger.names import check_run_id
from accounting_service.ledger.runs import LABEL
from accounting_service.store import runs
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest
from service_kit.errors import NotFound, PermissionDenied

_TEAM = f"{LABEL}team"


def check_visible(connection: Connection, run_ids: Iterable[str], team: str) -> None:
    """Another team's run is treated as one that does not exist."""
    for run_id in set(run_ids):
        for each, run in runs.load_tree(connection, check_run_id(run_id)).items():
            # A subagent's session may have been sent without a team, and its parent's with one.
            if run.origin.team != team and (each == run_id or run.origin.team):
                raise NotFound(f"no events are recorded for run {run_id}")


def confine_spend(request: GetSpendRequest, team: str) -> None:
    asked = {each.value for each in request.where if each.key == _TEAM}
    if asked - {team}:
        raise PermissionDenied(f"this token sees only the spend of team {team}")
    request.where.add(key=_TEAM, value=team)
