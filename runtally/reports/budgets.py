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
    rows = [
        [
            f"{status.budget.label_key}={status.budget.label_value}",
            f"{status.budget.period} ({status.budget.time_zone or 'UTC'})",
            limit_in_words(status.budget.limit),
            figures.dollars(Decimal(status.reserved_usd or 0)),
            figures.usage_line(status.spent),
        ]
        for status in statuses
    ]
    return Table("Budgets", ["Label", "Period", "Limit", "Reserved", "Spent in this period"], rows)


def budget_json(status: BudgetStatus) -> Json:
    budget, limit = status.budget, status.budget.limit
    return {
        "label_key": budget.label_key,
        "label_value": budget.label_value,
        "period": budget.period,
        "time_zone": budget.time_zone or "UTC",
        "max_cost_usd": limit.max_cost_usd if limit.HasField("max_cost_usd") else None,
        "max_tokens": limit.max_tokens if limit.HasField("max_tokens") else None,
        "spent": figures.totals_json(status.spent),
        "reserved_usd": status.reserved_usd or "0",
    }
