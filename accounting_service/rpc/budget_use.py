"""The metric of how much of each standing budget is used."""

from collections.abc import Callable
from heapq import nlargest

from accounting_service.ledger.budgets import share_used
from accounting_service.rpc.standing_budgets import list_budgets
from accounting_service.store.budgets import EACH
from runtally_api.accounting.v1 import budgets_pb2 as pb
from service_kit.callers import Caller
from service_kit.database import Database
from service_kit.metrics import MAX_LABEL_VALUES, Gauge

USED = Gauge(
    "runtally_budget_used_ratio",
    "The share of a standing budget that is spent in its current period.",
    ["budget", "period"],
)


async def measure_budgets(database: Database, clock: Callable[[], int]) -> None:
    request, statuses = pb.ListBudgetsRequest(), list[pb.BudgetStatus]()
    while True:
        page = await database.read(list_budgets, request, Caller(), clock())
        # A budget on `user=*` is listed again for each user, with what that user has spent.
        statuses += [each for each in page.budgets if each.budget.label_value != EACH]
        if not page.next_page_token:
            break
        request.page_token = page.next_page_token
    USED.clear()
    for status in nlargest(MAX_LABEL_VALUES, statuses, key=share_used):
        budget = status.budget
        label = f"{budget.label_key}={budget.label_value}"
        USED.set(float(share_used(status)), budget=label, period=budget.period)
