"""One run: its header and buttons, the body of its report, and the panel of the open node."""

import asyncio

from runtally.client import is_active
from runtally.reports.gather import gather_run
from runtally.reports.history import gather_history
from runtally.reports.html.pages import run_body
from runtally.reports.outline import Outline
from runtally.reports.run_report import run_facts
from runtally.ui.links import RunLinks
from runtally.ui.pages.node_panel import gather_panel
from runtally.ui.visits import Page, Visit


async def page(visit: Visit) -> Page:
    client, node_id = visit.client, visit.given("node")
    view = await gather_run(client.executor, client.accounting, visit.run_id, large_outputs=False)
    run = view.run
    outline = await asyncio.to_thread(Outline, view, await gather_history(client.accounting, view))
    panel = None
    if node_id:
        panel = await gather_panel(client, outline, node_id, visit.given("iteration"))
    values = {
        "view": view,
        "facts": run_facts(view),
        "body": await asyncio.to_thread(run_body, outline, RunLinks(run.run_id), node_id),
        "panel": panel,
    }
    # A script's transcript grows without any event.
    return Page("run.html", values, run.run_id, 1 if is_active(run) else 10)
