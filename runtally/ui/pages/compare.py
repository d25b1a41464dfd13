"""Runs side by side."""

import asyncio

from runtally.reports.compare import comparison
from runtally.reports.gather import gather_for_comparison
from runtally.ui.visits import Page, Visit
from service_kit.errors import InvalidArgument

_MOST_RUNS = 10


async def page(visit: Visit) -> Page:
    client, run_ids = visit.client, list(dict.fromkeys(visit.query.getlist("run")))
    if not 2 <= len(run_ids) <= _MOST_RUNS:
        raise InvalidArgument(
            f"tick from 2 to {_MOST_RUNS} runs in the list, and then compare them"
        )
    views = await asyncio.gather(
        *(gather_for_comparison(client.executor, client.accounting, run_id) for run_id in run_ids)
    )
    return Page("compare.html", {"views": views, "document": comparison(views)})
