"""The spend table: sums by period, which a window of any days in any time zone is read from."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from msgspec.structs import astuple
from sqlalchemy import (
    BigInteger,
    Connection,
    Select,
    bindparam,
    cast,
    func,
    select,
    union_all,
)

from accounting_service.ledger.periods import QUARTERS_PER_DAY
from accounting_service.ledger.sums import NOTHING, Fate, Sum, add_to, without_zeros
from accounting_service.store.tables import SPEND_FIGURES, spend
from service_kit import bulk

MODEL, WORKFLOW, NODE, UNPRICED, LABEL = "model", "workflow", "node", "unpriced", "label:"

# dimension, quarter, name, fate
SpendKey = tuple[str, int, str, Fate]

# No write adds this much to a column, so a sum of 900 million writes still fits 64 bits.
LIMB = 10**10
_NANO = 10**9
_COST = SPEND_FIGURES.index("cost_nanos")


def add(connection: Connection, changes: Mapping[SpendKey, Sum]) -> None:
    days: dict[SpendKey, Sum] = {}
    rows: list[tuple[Any, ...]] = []
    for (dimension, quarter, name, fate), amount in changes.items():
        if amount != NOTHING:
            add_to(days, (dimension, quarter - quarter % QUARTERS_PER_DAY, name, fate), amount)
            _add_rows(rows, (dimension, 1, quarter, name, int(fate)), amount)
    for (dimension, day, name, fate), amount in days.items():
        _add_rows(rows, (dimension, QUARTERS_PER_DAY, day, name, int(fate)), amount)
    # One order for all replicas, so that they cannot deadlock.
    rows.sort()
    bulk.write_rows(connection, spend, rows, "add")


def _add_rows(rows: list[tuple[Any, ...]], key: tuple[Any, ...], amount: Sum) -> None:
    figures = list(astuple(amount))
    figures[_COST], attos = divmod(amount.cost, _NANO)
    figures.append(attos)
    limb = 0
    while max(figures) >= LIMB or min(figures) <= -LIMB:
        carried = [figure // LIMB if figure >= 0 else -(-figure // LIMB) for figure in figures]
        rows.append((*key, limb, *(f - c * LIMB for f, c in zip(figures, carried, strict=True))))
        figures, limb = carried, limb + 1
    rows.append((*key, limb, *figures))


def by_name(
    connection: Connection, dimension: str, window: range, only: str | None = None
) -> dict[tuple[str, Fate], Sum]:
    """Whole UTC days come from their own rows, and only the edges from quarters."""
    first_day = min(window.start + -window.start % QUARTERS_PER_DAY, window.stop)
    end_of_days = max(window.stop - window.stop % QUARTERS_PER_DAY, first_day)
    bounds = {"b0": window.start, "b1": first_day, "b2": end_of_days, "b3": window.stop}
    query = _by_name_query(only is not None)
    return _sums(connection.execute(query, {"dimension": dimension, "only": only, **bounds}).all())


def by_period(
    connection: Connection, window: range, whole_days: bool
) -> dict[tuple[int, Fate], Sum]:
    """Keyed by the first quarter of each period."""
    query = _grouped("start", QUARTERS_PER_DAY if whole_days else 1, "b0", "b1")
    bounds = {"b0": window.start, "b1": window.stop}
    return _sums(connection.execute(query, {"dimension": MODEL, **bounds}).all())


@cache
def _by_name_query(one_name: bool) -> Any:
    parts = [
        _grouped("name", 1, "b0", "b1"),
        _grouped("name", QUARTERS_PER_DAY, "b1", "b2"),
        _grouped("name", 1, "b2", "b3"),
    ]
    if one_name:
        parts = [part.where(spend.c.name == bindparam("only")) for part in parts]
    return union_all(*parts)


def _grouped(column: str, span: int, start: str, stop: str) -> Select[Any]:
    key = (spend.c[column], spend.c.fate, spend.c.limb)
    sums = (cast(func.sum(spend.c[figure]), BigInteger) for figure in SPEND_FIGURES)
    query: Select[Any] = select(*key, *sums).group_by(*key)
    return query.where(
        spend.c.dimension == bindparam("dimension"),
        spend.c.span == span,
        spend.c.start >= bindparam(start),
        spend.c.start < bindparam(stop),
    )


def _sums(rows: Iterable[Any]) -> dict[tuple[Any, Fate], Sum]:
    sums: dict[tuple[Any, Fate], Sum] = {}
    for name, fate, limb, *figures, attos in rows:
        figures[_COST] = figures[_COST] * _NANO + attos
        if limb:
            figures = [figure * LIMB**limb for figure in figures]
        add_to(sums, (name, Fate(fate)), Sum(*figures))
    return without_zeros(sums)
