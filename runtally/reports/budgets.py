"""Standing budgets, with what is spent of them."""

from collections.abc import Sequence
from decimal import Decimal

from runtally.reports import figures
from runtally.reports.run_json import Json
from runtally.reports.tables import Table
from runtally_api.accounting.v1.budgets_pb2 import BudgetStatus, Limit


def limit_in_words(limit: Limit) -> str:
    """Such as "$5.00 or 100,000 tokens". Empty if there is no limit."""
    parts = []
    if limit.max_cost_usd:
        parts.append(figures.dollars(Decimal(limit.max_cost_usd)))
    if limit.HasField("max_tokens"):
        parts.append(f"{limit.max_tokens:,} tokens")
    return " or ".join(parts)


def budgets_table(statuses: Sequence[BudgetStatus]) -> Table:
    rows = list(map(_row, statuses))
    return Table("Budgets", ["Label", "Period", "Limit", "Reserved", "Spent in this period"], rows)


def _row(status: BudgetStatus) -> list[str]:
    budget = status.budget
    label = f"{budget.label_key}={budget.label_value}"
    period, limit = f"{budget.period} ({budget.time_zone or 'UTC'})", limit_in_words(budget.limit)
    if not status.HasField("spent"):
        return [label, period, f"{limit} each", "", ""]
    if status.for_each:
        label += f" (from {budget.label_key}=*)"
    reserved = figures.dollars(Decimal(status.reserved_usd or 0))
    return [label, period, limit, reserved, figures.usage_line(status.spent)]


def budget_json(status: BudgetStatus) -> Json:
    budget, limit = status.budget, status.budget.limit
    return {
        "label_key": budget.label_key,
        "label_value": budget.label_value,
        "period": budget.period,
        "time_zone": budget.time_zone or "UTC",
        "max_cost_usd": limit.max_cost_usd if limit.HasField("max_cost_usd") else None,
        "max_tokens": limit.max_tokens if limit.HasField("max_tokens") else None,
        "spent": figures.totals_json(status.spent) if status.HasField("spent") else None,
        "for_each": status.for_each,
        "reserved_usd": status.reserved_usd or "0",
    }
