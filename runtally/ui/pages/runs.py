"""Runs: the executor's, or those that only the ledger has, with a search and filters."""

from collections.abc import Sequence

from runtally.client import AsyncClient
from runtally.client.values import status_number
from runtally.reports.run_lists import update_totals
from runtally.reports.run_view import RUN_STATUSES, recorded_run
from runtally.ui.links import url
from runtally.ui.visits import Page, Visit, Visitor
from runtally_api.accounting.v1.accounting_pb2 import ListRecordedRunsRequest
from runtally_api.accounting.v1.spend_pb2 import Filter
from runtally_api.accounting.v1.usage_pb2 import Totals
from runtally_api.executor.v1.executor_pb2 import ListRunsRequest, Run

PAGE_SIZE = 50
_FILTERS = ("q", "status", "workflow", "source")
_NEEDS_A_PERSON = "waiting"
_OTHER_SOURCES = {
    "claude-code": "Claude Code sessions",
    "codex": "Codex sessions",
    "otlp": "Telemetry",
    "recorder": "Recorded runs",
    "archon": "Archon runs",
}


async def page(visit: Visit) -> Page:
    filters = {name: visit.given(name) for name in _FILTERS}
    runs, token = await (_recorded if filters["source"] else _executed)(visit)
    statuses = {name: name.capitalize() for name in RUN_STATUSES.values()}
    values = {
        "filters": filters,
        "statuses": {"": "Any status", _NEEDS_A_PERSON: "Needs a person", **statuses},
        "sources": {"": "Workflow runs", **_OTHER_SOURCES},
        "runs": runs,
        "costs": _stored_costs(runs) if filters["source"] else await costs_of(visit.client, runs),
        "newest": visit.given("page") and url("runs", **filters),
        "older": token and url("runs", **filters, page=token),
    }
    return Page("runs.html", values)


async def costs_of(client: AsyncClient, runs: Sequence[Run]) -> dict[str, Totals]:
    """By id, the totals now. A run that has not begun has none."""
    so_far = await update_totals(client.accounting, runs)
    return _stored_costs(runs) | so_far


async def runs_by_id(visitor: Visitor, run_ids: Sequence[str]) -> dict[str, Run]:
    """Of a run that neither service lists, this has just the id."""
    client, runs = visitor.client, {run_id: Run(run_id=run_id) for run_id in run_ids}
    if runs and visitor.sees_runs:
        request = ListRunsRequest(run_ids=run_ids, include_sub_runs=True)
        runs |= {run.run_id: run for run in (await client.executor.ListRuns(request)).runs}
    if others := [Filter(key="run", value=key) for key, run in runs.items() if not run.status]:
        recorded = ListRecordedRunsRequest(where=others, include_sub_runs=True)
        listed = await client.accounting.ListRecordedRuns(recorded)
        runs |= {run.run_id: recorded_run(run) for run in listed.runs}
    return runs


def _stored_costs(runs: Sequence[Run]) -> dict[str, Totals]:
    return {run.run_id: run.metadata.usage for run in runs if run.metadata.HasField("usage")}


async def _executed(visit: Visit) -> tuple[Sequence[Run], str]:
    request = ListRunsRequest(
        search=visit.given("q"),
        workflow=visit.given("workflow"),
        page_token=visit.given("page"),
        page_size=PAGE_SIZE,
    )
    if (status := visit.given("status")) == _NEEDS_A_PERSON:
        request.waiting = True
    elif status:
        request.status = status_number(status)
    listed = await visit.client.executor.ListRuns(request)
    return listed.runs, listed.next_page_token


async def _recorded(visit: Visit) -> tuple[Sequence[Run], str]:
    source, start = visit.given("source"), visit.given("q")
    if start and source not in ("recorder", "archon"):
        start = f"session:{start.removeprefix('session:')}"
    request = ListRecordedRunsRequest(
        where=[Filter(key="source", value=source)],
        run_id_prefix=start,
        workflow=visit.given("workflow"),
        status=visit.given("status").replace(_NEEDS_A_PERSON, "paused"),
        page_token=visit.given("page"),
        page_size=PAGE_SIZE,
    )
    listed = await visit.client.accounting.ListRecordedRuns(request)
    return [recorded_run(run) for run in listed.runs], listed.next_page_token
