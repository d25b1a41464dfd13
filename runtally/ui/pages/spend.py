"""Spend: any grouping and filter over any window, and the runs behind each bar."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from accounting_service.ledger.budgets import share_used
from accounting_service.ledger.periods import PERIODS
from accounting_service.ledger.questions import MAX_KEYS
from runtally.client import AsyncClient
from runtally.reports.gather import pages
from runtally.reports.html.pages import spend_body
from runtally.reports.spend import spend_request, spend_table
from runtally.ui.links import SpendLinks, window_url
from runtally.ui.pages.runs import PAGE_SIZE, runs_by_id
from runtally.ui.visits import Page, Visit
from runtally_api.accounting.v1.budgets_pb2 import BudgetStatus, ListBudgetsRequest
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest, GetSpendResponse
from service_kit.errors import InvalidArgument

_WINDOWS = {"today": "Today", "7d": "7 days", "30d": "30 days", "month": "This month", "all": "All"}
_KEYS = ("workflow", "model", "node", "project", "user", "source", "provider", "run", "session")
_MOST_ROWS = 100
_MOST_PERIODS = 10_000


@dataclass(frozen=True)
class Meter:
    status: BudgetStatus
    # Of whichever limit is nearer. It may be over 100.
    percent: int


def window_of(visit: Visit) -> GetSpendRequest:
    since = visit.given("since") or "30d"
    by = list(dict.fromkeys(filter(None, map(str.strip, visit.query.getlist("by")))))
    if len(by) > MAX_KEYS:
        raise InvalidArgument(f"group by at most {MAX_KEYS} keys")
    return spend_request(
        by or ["workflow", "model"],
        [_filter(text) for text in dict.fromkeys(visit.query.getlist("where")) if text.strip()],
        "" if since == "all" else since,
        visit.given("until"),
        visit.setup.time_zone,
        include_sub_runs=True,
    )


async def page(visit: Visit) -> Page:
    client, window = visit.client, window_of(visit)
    period = next((key for key in window.group_by if key in PERIODS), "day")
    ranked = [key for key in window.group_by if key not in PERIODS]
    columns, *rankings = await asyncio.gather(
        _spend(client, window, [period], _MOST_PERIODS),
        *(_spend(client, window, [key], _MOST_ROWS) for key in ranked),
    )
    splits = {period: columns, **dict(zip(ranked, rankings, strict=True))}
    links = SpendLinks(window, visit.visitor.sees_runs)
    values = {
        "window": window,
        "windows": _WINDOWS,
        "keys": list(dict.fromkeys([*_KEYS, *PERIODS, *window.group_by])),
        "body": await asyncio.to_thread(spend_body, window, splits, links),
        "spend": columns,
        "is_cut": any(each.next_page_token for each in rankings),
        "meters": await budget_meters(client),
    }
    return Page("spend.html", values)


async def table_fragment(visit: Visit) -> Page:
    """By all the keys together. It can have very many rows, so it is read only when opened."""
    window = window_of(visit)
    spend = await _spend(visit.client, window, window.group_by, _MOST_ROWS)
    values = {"table": spend_table(window.group_by, spend), "is_cut": bool(spend.next_page_token)}
    return Page("spend_table.html", values, refresh_seconds=0)


async def runs_page(visit: Visit) -> Page:
    client, window = visit.client, window_of(visit)
    spend = await _spend(client, window, ["run"], PAGE_SIZE, visit.given("page"))
    token = spend.next_page_token
    values = {
        "window": window,
        "spend": spend,
        "runs": await runs_by_id(visit.visitor, [row.key for row in spend.rows]),
        "cheaper": token and window_url("spend/runs", window, page=token),
    }
    # It is not live, since its rows would change places under the pointer.
    return Page("spend_runs.html", values, refresh_seconds=0)


async def budget_meters(client: AsyncClient) -> list[Meter]:
    """The fullest first."""
    listed = await pages(client.accounting.ListBudgets, ListBudgetsRequest())
    # A budget for each value of a label is listed once without figures, and then value by value.
    statuses = [status for page in listed for status in page.budgets if status.HasField("spent")]
    meters = [Meter(status, int(100 * share_used(status))) for status in statuses]
    return sorted(meters, key=lambda meter: -meter.percent)


async def _spend(
    client: AsyncClient, window: GetSpendRequest, by: Sequence[str], rows: int, token: str = ""
) -> GetSpendResponse:
    request = GetSpendRequest()
    request.CopyFrom(window)
    request.group_by[:] = by
    request.page_size, request.page_token = rows, token
    return await client.accounting.GetSpend(request)


def _filter(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InvalidArgument(f"write a filter as KEY=VALUE, such as user=ada; {text!r} is not one")
    return key.strip(), value
