"""Now: what needs a person, what runs, what waits, what failed, and today's spend."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runtally.cli.progress import NodeProgress, Progress
from runtally.client import AsyncClient
from runtally.reports.spend import limit_lines, spend_request
from runtally.ui.links import SpendLinks
from runtally.ui.pages.runs import costs_of
from runtally.ui.pages.spend import budget_meters
from runtally.ui.pages.spend import page as spend_page
from runtally.ui.visits import Page, Visit
from runtally_api.accounting.v1.spend_pb2 import ListLimitsRequest
from runtally_api.executor.v1.executor_pb2 import Run

_MOST_OPEN = 20
_MOST_READ = 200
_MOST_ENDED = 5
_MOST_NODES = 4
_MOST_STEPS = 24
_BUSY = ("running", "retrying")


@dataclass(frozen=True)
class AtWork:
    """A running run, and what its nodes and those of its sub-runs are doing."""

    run: Run
    # The state of each top-level node.
    steps: list[str]
    # By run id and node.
    busy: list[tuple[str, NodeProgress]]


async def page(visit: Visit) -> Page:
    if not visit.visitor.sees_runs:
        return await spend_page(visit)
    client = visit.client
    today = spend_request(["workflow"], (), "today", "", visit.setup.time_zone, True)
    today.page_size = _MOST_ENDED
    lists, spend, meters, limits = await asyncio.gather(
        _lists(client),
        client.accounting.GetSpend(today),
        budget_meters(client),
        client.accounting.ListLimits(ListLimitsRequest()),
    )
    shown = {name: runs[:_MOST_OPEN] for name, runs in lists.items()}
    costs, at_work = await asyncio.gather(
        costs_of(client, [run for runs in shown.values() for run in runs]),
        _at_work(visit, shown["running"]),
    )
    values = {
        "shown": shown,
        "has_more": {name: len(runs) > _MOST_OPEN for name, runs in lists.items()},
        "at_work": at_work,
        "costs": costs,
        "today": spend,
        "links": SpendLinks(today),
        "meters": meters,
        "limits": limit_lines(limits.limits),
        "most_nodes": _MOST_NODES,
        "most_steps": _MOST_STEPS,
    }
    return Page("now.html", values, refresh_seconds=5)


async def _lists(client: AsyncClient) -> dict[str, list[Run]]:
    needing, running, queued, paused, failed, completed = await asyncio.gather(
        client.list(waiting=True, limit=_MOST_READ),
        client.list(status="running", limit=_MOST_OPEN + 1),
        client.list(status="pending", limit=_MOST_OPEN + 1),
        client.list(status="paused", limit=_MOST_READ),
        client.list(status="failed", limit=_MOST_ENDED),
        client.list(status="completed", limit=_MOST_ENDED),
    )
    timed = [run for run in paused if run.pause.HasField("until") and not run.HasField("gate")]
    return {
        # A new question goes below the one that someone may be reading.
        "needing": sorted(needing, key=lambda run: run.updated_at.ToNanoseconds()),
        "running": running,
        "waiting": [*timed, *queued],
        "failed": failed,
        "completed": completed,
    }


async def _at_work(visit: Visit, running: Sequence[Run]) -> list[AtWork]:
    client, sub_runs = visit.client, []
    if running:
        listed = await client.list(status="running", include_sub_runs=True, limit=3 * _MOST_OPEN)
        sub_runs = [run for run in listed if run.parent_run_id]
    progress = await visit.visitor.activities.of(client, [*running, *sub_runs])
    return [
        AtWork(run, _steps(progress[run.run_id]), _busy(run.run_id, progress)) for run in running
    ]


def _steps(progress: Progress) -> list[str]:
    return [node.state for node in progress.nodes.values() if node.position[1] == 0]


def _busy(run_id: str, progress: Mapping[str, Progress]) -> list[tuple[str, NodeProgress]]:
    """The nodes that have something to say come first."""
    busy = [(run_id, node) for node in progress[run_id].nodes.values() if node.state in _BUSY]
    for child_id, child in progress.items():
        if child.run.parent_run_id == run_id:
            busy += _busy(child_id, progress)
    return sorted(busy, key=lambda pair: not pair[1].note)
