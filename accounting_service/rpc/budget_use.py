"""The metric of how much of each standing budget is used."""

from collections.abc import Callable
from heapq import nlargest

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
    for status in nlargest(MAX_LABEL_VALUES, statuses, key=_share_used):
        budget = status.budget
        label = f"{budget.label_key}={budget.label_value}"
        USED.set(_share_used(status), budget=label, period=budget.period)


def _share_used(status: pb.BudgetStatus) -> float:
    """Of its dollars or its tokens, whichever is nearer to the limit. A limit of 0 is used up."""
    limit, spent = status.budget.limit, status.spent
    pairs = []
    if limit.HasField("max_cost_usd"):
        pairs.append((float(spent.cost_usd or 0), float(limit.max_cost_usd)))
    if limit.HasField("max_tokens"):
        pairs.append((spent.input_tokens + spent.output_tokens, limit.max_tokens))
    return max(used / most if most else 1.0 for used, most in pairs)
