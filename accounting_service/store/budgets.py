"""Standing budgets, and the money that calls in flight hold against any budget."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, select, tuple_

from accounting_service.ledger.budgets import Limit, read_usd, still_held
from accounting_service.ledger.money import format_usd
from accounting_service.ledger.names import number_of
from accounting_service.ledger.nodes import Attempt
from accounting_service.ledger.periods import DAY, current_period, zone_named
from accounting_service.ledger.runs import LABEL
from accounting_service.ledger.sums import Sum, add_to
from accounting_service.store import nodes, runs, spend
from accounting_service.store.tables import budgets, reservations
from service_kit import bulk

# A process that died and is never resumed must not hold a shared budget for ever.
RESERVATION_LIFETIME = DAY
# As a label's value: each value has the limit to itself.
EACH = "*"


class AttemptKey(NamedTuple):
    run_id: str
    node_id: str
    iteration: str
    invocation: int
    attempt: int


class LabelBudget(NamedTuple):
    label_key: str
    label_value: str
    period: str
    time_zone: str
    limit: Limit
    # It is one value's part in a budget on EACH.
    for_each: bool = False

    def for_value(self, value: str) -> "LabelBudget":
        return self._replace(label_value=value, for_each=True)

    @property
    def scope(self) -> int:
        return number_of(f"label\0{self.label_key}\0{self.label_value}")


def scope_of_run(run_id: str) -> int:
    return number_of(f"run\0{run_id}")


def save(connection: Connection, budget: LabelBudget) -> None:
    max_cost, max_tokens = budget.limit
    row = (*budget[:4], None if max_cost is None else format_usd(max_cost), max_tokens)
    bulk.write_rows(connection, budgets, [row], "replace")


def remove(connection: Connection, key: tuple[str, str, str]) -> bool:
    matches = tuple_(*budgets.primary_key) == tuple_(*key)
    return connection.execute(delete(budgets).where(matches)).rowcount > 0


def of_labels(connection: Connection, labels: Mapping[str, str]) -> list[LabelBudget]:
    """A value's own budget replaces the one on EACH for the same period."""
    keys = sorted({*labels.items(), *((key, EACH) for key in labels)})
    found: dict[tuple[str, str], LabelBudget] = {}
    for budget in _with_labels(connection, keys):
        value, slot = labels[budget.label_key], (budget.label_key, budget.period)
        if budget.label_value == value:
            found[slot] = budget
        else:
            found.setdefault(slot, budget.for_value(value))
    return [found[slot] for slot in sorted(found)]


def spent_by_value(connection: Connection, on_each: LabelBudget, now: int) -> dict[str, Sum]:
    """Of the values that the budget covers, those that have usage in its current period."""
    zone, key = zone_named(on_each.time_zone), on_each.label_key
    window = current_period(on_each.period, zone, now)
    spent: dict[str, Sum] = {}
    for (value, _), amount in spend.grouped(connection, [LABEL + key], {}, window, zone).items():
        add_to(spent, value, amount)
    own = _with_labels(connection, [(key, value) for value in spent])
    left_out = {"", *(budget.label_value for budget in own if budget.period == on_each.period)}
    return {value: spent[value] for value in sorted(spent.keys() - left_out)}


def _with_labels(connection: Connection, labels: list[tuple[str, str]]) -> list[LabelBudget]:
    columns = ", ".join(budgets.c.keys())
    rows = bulk.read_rows(connection, budgets, "label_key, label_value", labels, columns)
    return [_budget_in(row) for row in rows]


def starting_at(
    connection: Connection, key: tuple[Any, ...] | None, limit: int
) -> list[LabelBudget]:
    query = select(budgets).order_by(*budgets.primary_key).limit(limit)
    if key:
        query = query.where(tuple_(*budgets.primary_key) >= tuple_(*key))
    return [_budget_in(row) for row in connection.execute(query)]


def spent_under(connection: Connection, budget: LabelBudget, now: int) -> Sum:
    window = current_period(budget.period, zone_named(budget.time_zone), now)
    return spend.of_label(connection, budget.label_key, budget.label_value, window)


def holds(
    connection: Connection, scopes: Sequence[int], now: int
) -> dict[tuple[int, AttemptKey], int | None]:
    """What each reservation still holds, or None if it is over."""
    columns = ", ".join(reservations.c.keys())
    rows = bulk.read_rows(connection, reservations, "scope", [(s,) for s in scopes], columns)
    keys = [AttemptKey(*row[1:6]) for row in rows]
    of_runs = runs.load(connection, {key.run_id for key in keys})
    attempts = find_attempts(connection, keys)
    return {
        (scope, key): None
        if made_at < now - RESERVATION_LIFETIME
        else still_held(
            read_usd("amount", amount_usd),
            key.invocation,
            of_runs.get(key.run_id),
            attempts.get(key),
        )
        for (scope, *_, amount_usd, made_at), key in zip(rows, keys, strict=True)
    }


def find_attempts(connection: Connection, keys: Sequence[AttemptKey]) -> dict[AttemptKey, Attempt]:
    pages = nodes.pages_of_nodes(connection, list({key[:3] for key in keys}))
    return {
        AttemptKey(*key, attempt.invocation, attempt.number): attempt
        for key, _, node in pages
        for attempt in node.attempts
    }


def reserve(
    connection: Connection, scopes: Sequence[int], key: AttemptKey, amount: int, now: int
) -> None:
    rows = [(scope, *key, format_usd(amount), now) for scope in scopes]
    bulk.write_rows(connection, reservations, rows, "replace")


def release(connection: Connection, over: Sequence[tuple[int, AttemptKey]]) -> None:
    for scope, key in over:
        matches = tuple_(*reservations.primary_key) == tuple_(scope, *key)
        connection.execute(delete(reservations).where(matches))


def forget_expired(connection: Connection, now: int) -> None:
    """The last reservations of a finished run meet no later check that would release them."""
    key = reservations.primary_key.columns
    expired = select(*key).where(reservations.c.made_at < now - RESERVATION_LIFETIME)
    expired = expired.limit(100).with_for_update(skip_locked=True)
    connection.execute(delete(reservations).where(tuple_(*key).in_(expired)))


def _budget_in(row: Any) -> LabelBudget:
    label_key, label_value, period, time_zone, max_cost_usd, max_tokens = row
    max_cost = None if max_cost_usd is None else read_usd("max_cost_usd", max_cost_usd)
    return LabelBudget(label_key, label_value, period, time_zone, Limit(max_cost, max_tokens))
