"""SetBudget, DeleteBudget and ListBudgets."""

from collections.abc import Iterator

from sqlalchemy import Connection

from accounting_service.ledger.budgets import NO_LIMIT, read_limit
from accounting_service.ledger.money import format_usd
from accounting_service.ledger.names import tidy_name
from accounting_service.ledger.periods import zone_named
from accounting_service.ledger.sums import Sum, to_totals
from accounting_service.rpc import actions
from accounting_service.store import budgets
from accounting_service.store.budgets import EACH, LabelBudget
from runtally_api.accounting.v1 import budgets_pb2 as pb
from service_kit.callers import Caller
from service_kit.errors import InvalidArgument, NotFound
from service_kit.paging import decode_page_token, fill_page, page_size


def set_budget(connection: Connection, budget: pb.StandingBudget, caller: Caller, now: int) -> None:
    if not budget.label_value:
        raise InvalidArgument(f"label_value is required; give {EACH} for a limit on each value")
    limit = read_limit(budget.limit)
    if limit == NO_LIMIT:
        raise InvalidArgument("a budget needs max_cost_usd, max_tokens or both")
    zone_named(budget.time_zone)
    saved = LabelBudget(*_identity(budget), budget.time_zone or "UTC", limit)
    budgets.save(connection, saved)
    parts = ", ".join(f"{field.name}={value}" for field, value in budget.limit.ListFields())
    detail = f"{saved.label_key}={saved.label_value} per {saved.period}: {parts}"
    actions.record(connection, caller, now, "set_budget", detail)


def delete_budget(
    connection: Connection, request: pb.DeleteBudgetRequest, caller: Caller, now: int
) -> None:
    label_key, label_value, period = identity = _identity(request)
    if not budgets.remove(connection, identity):
        raise NotFound(f"label {label_key}={label_value} has no budget for each {period}")
    detail = f"{label_key}={label_value} per {period}"
    actions.record(connection, caller, now, "delete_budget", detail)


def _identity(budget: pb.StandingBudget | pb.DeleteBudgetRequest) -> tuple[str, str, str]:
    if not budget.label_key:
        raise InvalidArgument("label_key is required")
    if budget.period not in ("day", "month"):
        raise InvalidArgument(f"period is {budget.period[:40]!r}; use day or month")
    return tidy_name(budget.label_key), tidy_name(budget.label_value), budget.period


def list_budgets(
    connection: Connection, request: pb.ListBudgetsRequest, caller: Caller, now: int
) -> pb.ListBudgetsResponse:
    response = pb.ListBudgetsResponse()
    if caller.only_team:
        for budget in budgets.of_labels(connection, caller.labels):
            spent = budgets.spent_under(connection, budget, now)
            response.budgets.append(_status(connection, budget, spent, now))
        return response
    size = page_size(request.page_size, default=100, maximum=1000)
    after = decode_page_token(request.page_token, str, str, str, str)

    def listed() -> Iterator[tuple[tuple[str, ...], pb.BudgetStatus]]:
        # The first may have been listed whole, and the last shows that there is another page.
        for stored in budgets.starting_at(connection, after and after[:3], size + 2):
            parts: dict[str, Sum | None]
            if stored.label_value == EACH:
                parts = {"": None, **budgets.spent_by_value(connection, stored, now)}
            else:
                parts = {"": budgets.spent_under(connection, stored, now)}
            for value, spent in parts.items():
                if not (after and after[:3] == stored[:3] and value <= after[3]):
                    budget = stored.for_value(value) if value else stored
                    yield (*stored[:3], value), _status(connection, budget, spent, now)

    response.next_page_token = fill_page(response.budgets, listed(), size)
    return response


def _status(
    connection: Connection, budget: LabelBudget, spent: Sum | None, now: int
) -> pb.BudgetStatus:
    max_cost, max_tokens = budget.limit
    held = sum(amount or 0 for amount in budgets.holds(connection, [budget.scope], now).values())
    return pb.BudgetStatus(
        budget=pb.StandingBudget(
            label_key=budget.label_key,
            label_value=budget.label_value,
            period=budget.period,
            time_zone=budget.time_zone,
            limit=pb.Limit(
                max_cost_usd=None if max_cost is None else format_usd(max_cost),
                max_tokens=max_tokens,
            ),
        ),
        spent=None if spent is None else to_totals(spent),
        reserved_usd=format_usd(held),
        for_each=budget.for_each,
    )
