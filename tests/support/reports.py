"""Runs to report on, and every view of them."""

import json

from runtally.reports.compare import comparison, comparison_json
from runtally.reports.documents import as_markdown, as_text
from runtally.reports.gather import gather_run
from runtally.reports.history import gather_history
from runtally.reports.html.pages import run_page, spend_page
from runtally.reports.run_json import report_json
from runtally.reports.run_report import run_report
from runtally.reports.spend import gather_spend, spend_csv, spend_json, spend_report
from runtally.reports.summary import run_summary
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest
from tests.support.ledger import PRICES, open_ledger

SPLITS = ("model", "workflow", "node", "day")


def priced_ledger(folder):
    (folder / "prices.yaml").write_text(PRICES)
    return open_ledger(f"sqlite:///{folder / 'ledger.db'}", folder / "prices.yaml")


async def view_of(ledger, run_id="r"):
    return await gather_run(None, ledger.stub, run_id)


async def page_of(ledger, run_id="r"):
    view = await view_of(ledger, run_id)
    return run_page(view, await gather_history(ledger.stub, view))


async def markdown_of(ledger, run_id="r"):
    view = await view_of(ledger, run_id)
    return as_markdown(run_report(view, await gather_history(ledger.stub, view)))


async def spend_splits(ledger):
    return {by: await gather_spend(ledger.stub, GetSpendRequest(by=by)) for by in SPLITS}


async def every_view(ledger, *run_ids):
    """The text of each view by its name, which ends in its format."""
    views = [await view_of(ledger, run_id) for run_id in run_ids]
    splits = await spend_splits(ledger)
    texts = {
        "summary.txt": run_summary(views[0]),
        "report.md": await markdown_of(ledger, run_ids[0]),
        "report.json": json.dumps(report_json(views[0])),
        "report.html": await page_of(ledger, run_ids[0]),
        "compare.txt": as_text(comparison(views)),
        "compare.md": as_markdown(comparison(views)),
        "compare.json": json.dumps(comparison_json(views)),
        "spend.html": spend_page(GetSpendRequest(), splits),
    }
    for by, spend in splits.items():
        request = GetSpendRequest(by=by)
        texts[f"spend-{by}.txt"] = as_text(spend_report(request, spend))
        texts[f"spend-{by}.md"] = as_markdown(spend_report(request, spend))
        texts[f"spend-{by}.json"] = json.dumps(spend_json(request, spend))
        texts[f"spend-{by}.csv"] = spend_csv(request, spend)
    return texts
