"""The spend table: sums by period, which a window of any days in any time zone is read from."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import tzinfo
from functools import cache
from itertools import pairwise, starmap
from typing import Any

from msgspec.structs import astuple
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    FromClause,
    Select,
    and_,
    bindparam,
    case,
    cast,
    false,
    func,
    literal_column,
    or_,
    select,
    union_all,
)

from accounting_service.ledger.periods import QUARTERS_PER_DAY, day_changes
from accounting_service.ledger.postings import MODEL_KEYS, SpendKey, Split, label_id
from accounting_service.ledger.questions import Filters
from accounting_service.ledger.runs import Traits
from accounting_service.ledger.sums import Sum, add_to, total_of, without_zeros
from accounting_service.store.tables import SPEND_FIGURES, spend, traits
from service_kit import bulk

# No write adds this much to a column, so a sum of 900 million writes still fits 64 bits.
LIMB = 10**10
_NANO = 10**9
_COST = SPEND_FIGURES.index("cost_nanos")
_SUMS = [cast(func.sum(spend.c[figure]), BigInteger) for figure in SPEND_FIGURES]
_COLUMNS: dict[str, ColumnElement[str]] = {
    "node": spend.c.name,
    "session": spend.c.name,
    "run": spend.c.run_id,
}
_KEY = ", ".join(column.name for column in spend.primary_key if column.name != "limb")
_IS_EMPTY = " AND ".join(f"{figure} = 0" for figure in SPEND_FIGURES)

# The key whose values are quarters of an hour, each of which stands for part of one local day.
TIME = "time"


def adding(changes: Mapping[SpendKey, Sum]) -> bulk.Write:
    """Call `delete_emptied` once it is written."""
    rows: list[tuple[Any, ...]] = []
    for key, amount in changes.items():
        _add_rows(rows, key, amount)
    return bulk.Write(spend, rows, "add")


def delete_emptied(connection: Connection, changes: Mapping[SpendKey, Sum]) -> None:
    """Each call that ends leaves the rows in which it counted while it ran."""
    left = [key for key, amount in changes.items() if amount.reports < 0 or amount.short < 0]
    bulk.delete_rows(connection, spend, _KEY, left, only=_IS_EMPTY)


def saving_traits(named: Mapping[int, Traits]) -> bulk.Write:
    rows = [(number, *trait) for number, of_id in named.items() for trait in of_id]
    return bulk.Write(traits, rows, "skip")


def delete_traits(connection: Connection, ids: Iterable[int]) -> None:
    bulk.delete_rows(connection, traits, "id", [(number,) for number in ids])


def load_traits(connection: Connection, ids: Iterable[int]) -> dict[int, dict[str, str]]:
    found: dict[int, dict[str, str]] = {number: {} for number in ids}
    for number, key, value in connection.execute(select(traits).where(traits.c.id.in_(found))):
        found[number][key] = value
    return found


def _add_rows(rows: list[tuple[Any, ...]], key: tuple[Any, ...], amount: Sum) -> None:
    figures = list(astuple(amount))
    # Towards zero, so that taking an amount out undoes putting it in, column by column.
    figures[_COST], attos = divmod(amount.cost, _NANO if amount.cost >= 0 else -_NANO)
    if amount.cost < 0:
        figures[_COST] = -figures[_COST]
    figures.append(attos)
    limb = 0
    while max(figures) >= LIMB or min(figures) <= -LIMB:
        carried = [figure // LIMB if figure >= 0 else -(-figure // LIMB) for figure in figures]
        rows.append((*key, limb, *(f - c * LIMB for f, c in zip(figures, carried, strict=True))))
        figures, limb = carried, limb + 1
    rows.append((*key, limb, *figures))


def of_label(connection: Connection, key: str, value: str, window: range) -> Sum:
    values = {"origin": label_id(key, value)}
    for index, (_, part) in enumerate(_parts(window)):
        values |= {f"start{index}": part.start, f"stop{index}": part.stop}
    return total_of(_read_row(row)[1] for row in connection.execute(_label_query(), values))


@cache
def _label_query() -> Any:
    query = select(spend.c.limb, *_SUMS).group_by(spend.c.limb)
    query = query.where(spend.c.origin == bindparam("origin"))
    return union_all(
        *(
            query.where(_within(Split.LABEL, span, bindparam(f"start{n}"), bindparam(f"stop{n}")))
            for n, (span, _) in enumerate(_parts(range(0)))
        )
    )


def can_answer(keys: Collection[str]) -> bool:
    """Whether one split has all of these keys."""
    return "response" not in keys and not ("node" in keys and "session" in keys)


def grouped(
    connection: Connection,
    keys: Sequence[str],
    filters: Filters,
    window: range,
    zone: tzinfo,
) -> dict[tuple[Any, ...], Sum]:
    """By the values of the keys, and then by fate."""
    used = {*keys, *filters}
    split = _split_with(used)
    cuts = day_changes(_days_with_spend(connection, window), zone) if TIME in keys else []
    parts = [(1, window)] if used & {"run", "session"} else _parts(window)

    source: FromClause = spend
    columns: list[ColumnElement[Any]] = []
    for key in keys:
        if key == TIME:
            columns.append(_part_of_day(cuts))
        elif key in _COLUMNS:
            columns.append(_COLUMNS[key])
        else:
            trait = traits.alias()
            source = source.outerjoin(trait, (trait.c.id == _id_of(key)) & (trait.c.key == key))
            columns.append(trait.c.value)
    columns += [spend.c.fate, spend.c.limb]
    query: Select[Any] = select(*columns, *_SUMS).select_from(source).group_by(*columns)
    query = query.where(*_matching(connection, filters))
    sums: dict[tuple[Any, ...], Sum] = {}
    for span, part in parts:
        if span > 1 and cuts:
            rows = _cut_days(connection, query, split, part, cuts, keys.index(TIME))
        else:
            rows = _rows(connection, query.where(_within(split, span, part.start, part.stop)))
        for row, amount in rows if part else ():
            add_to(sums, row, amount)
    return without_zeros(sums)


def dearest(
    connection: Connection, key: str, filters: Filters, windows: Sequence[range], count: int
) -> set[str]:
    """The first `count` runs or sessions: by cost, then by tokens, then by name."""
    column, split = _COLUMNS[key], _split_with({key, *filters})
    weight = case({0: 1.0, 1: float(LIMB)}, value=spend.c.limb, else_=float(LIMB**2))
    attos = cast(func.sum(spend.c.cost_attos), BigInteger)
    odd_attos = (attos % _NANO + _NANO) % _NANO
    nanos = func.sum(spend.c.cost_nanos * weight) + (attos - odd_attos) // _NANO
    tokens = func.sum((spend.c.input + spend.c.output) * weight)
    query = (
        select(column)
        .where(or_(false(), *(_within(split, 1, each.start, each.stop) for each in windows)))
        .where(*_matching(connection, filters))
        .group_by(column)
        # A run's rows can cancel each other out, when its usage has moved to another run.
        .having(or_(tokens > 0, func.sum(spend.c.reports + spend.c.short) > 0, nanos > 0))
        .order_by(nanos.desc(), odd_attos.desc(), tokens.desc())
        .order_by(column if bulk.is_sqlite(connection) else column.collate("C"))
    )
    return set(connection.scalars(query.limit(count)))


def _split_with(keys: set[str]) -> Split:
    return Split.NODE if "node" in keys else Split.RUN if keys & _COLUMNS.keys() else Split.PLAIN


def _cut_days(
    connection: Connection, query: Select[Any], split: Split, days: range, cuts: list[int], at: int
) -> Iterator[tuple[tuple[Any, ...], Sum]]:
    """The longest part of a day is the day less its other parts, so its quarters are not read."""
    longest = max(starmap(range, pairwise([0, *cuts, QUARTERS_PER_DAY])), key=len)

    def in_longest(key: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*key[:at], key[at] - key[at] % QUARTERS_PER_DAY + longest.start, *key[at + 1 :])

    whole = query.where(_within(split, QUARTERS_PER_DAY, days.start, days.stop))
    yield from ((in_longest(key), amount) for key, amount in _rows(connection, whole))
    elsewhere = ~(spend.c.start % QUARTERS_PER_DAY).between(longest.start, longest.stop - 1)
    for key, amount in _rows(
        connection, query.where(_within(split, 1, days.start, days.stop), elsewhere)
    ):
        yield key, amount
        yield in_longest(key), -amount


def days(connection: Connection) -> list[int]:
    """The first quarter of each UTC day that has a row of any split."""
    return list(connection.scalars(select(_part_of_day([])).distinct()))


def rows_of_day(connection: Connection, day: int) -> Iterator[tuple[SpendKey, Sum]]:
    """A key comes once for each of its limbs."""
    for split in Split:
        for span in (1, QUARTERS_PER_DAY):
            query = select(spend).where(_within(split, span, day, day + QUARTERS_PER_DAY))
            yield from map(_read_row, connection.execute(query))


def _parts(window: range) -> list[tuple[int, range]]:
    """Whole UTC days come from their own rows, and only the edges from quarters."""
    first_day = min(window.start + -window.start % QUARTERS_PER_DAY, window.stop)
    end_of_days = max(window.stop - window.stop % QUARTERS_PER_DAY, first_day)
    return [
        (1, range(window.start, first_day)),
        (QUARTERS_PER_DAY, range(first_day, end_of_days)),
        (1, range(end_of_days, window.stop)),
    ]


def _within(split: Split, span: int, start: Any, stop: Any) -> ColumnElement[bool]:
    of_split = (spend.c.split == split.value) & (spend.c.span == span)
    return and_(of_split, spend.c.start >= start, spend.c.start < stop)


def _days_with_spend(connection: Connection, window: range) -> Sequence[int]:
    within = _within(Split.PLAIN, QUARTERS_PER_DAY, window.start - QUARTERS_PER_DAY, window.stop)
    return connection.scalars(select(spend.c.start).where(within).distinct()).all()


def _part_of_day(cuts: list[int]) -> ColumnElement[Any]:
    """Rounds a row's start down to a UTC day, or to the last of the cuts within that day."""

    def constant(number: int) -> ColumnElement[int]:
        # PostgreSQL would not see that two parameters make the same expression.
        return literal_column(str(number), BigInteger)

    into_day = spend.c.start % constant(QUARTERS_PER_DAY)
    day = spend.c.start - into_day
    later = [(into_day >= constant(cut), constant(cut)) for cut in sorted(cuts, reverse=True)]
    return day + case(*later, else_=constant(0)) if cuts else day


def _id_of(key: str) -> ColumnElement[int]:
    return spend.c.model if key in MODEL_KEYS else spend.c.origin


def _matching(connection: Connection, filters: Filters) -> Iterator[ColumnElement[bool]]:
    for key, values in filters.items():
        with_key = select(traits.c.id).where(traits.c.key == key)
        if key in _COLUMNS:
            yield bulk.is_one_of(connection, _COLUMNS[key], list(values))
        elif "" in values:
            yield _id_of(key).not_in(with_key.where(traits.c.value.not_in(values)))
        else:
            # IS TRUE keeps PostgreSQL from making a join of it, and reading the window once per id.
            yield _id_of(key).in_(with_key.where(traits.c.value.in_(values))).is_(True)


def _rows(connection: Connection, query: Select[Any]) -> Iterator[tuple[tuple[Any, ...], Sum]]:
    for key, amount in map(_read_row, connection.execute(query)):
        yield tuple("" if value is None else value for value in key), amount


def _read_row(row: Sequence[Any]) -> tuple[Any, Sum]:
    limb, *figures, attos = row[-len(SPEND_FIGURES) - 1 :]
    figures[_COST] = figures[_COST] * _NANO + attos
    if limb:
        figures = [figure * LIMB**limb for figure in figures]
    return tuple(row[: -len(SPEND_FIGURES) - 1]), Sum(*figures)
