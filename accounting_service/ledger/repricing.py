"""What pricing again has changed, for the record."""

from collections.abc import Mapping
from typing import NamedTuple

from accounting_service.ledger.counting import Figure
from accounting_service.ledger.money import format_usd
from accounting_service.ledger.reports import Report
from accounting_service.ledger.sums import NOTHING, Sum, to_totals
from runtally_api.accounting.v1.spend_pb2 import PriceChange


class Change(NamedTuple):
    old: Sum = NOTHING
    new: Sum = NOTHING
    prices: frozenset[str] = frozenset()

    def plus(self, other: "Change") -> "Change":
        return Change(self.old + other.old, self.new + other.new, self.prices | other.prices)


# By model.
Changes = dict[str, Change]


def differs(old: Report, new: Report) -> bool:
    return (old.amount, old.unpriced, old.base_cost) != (new.amount, new.unpriced, new.base_cost)


def note_changes(changes: Changes, old: Figure, new: Figure, prices: Mapping[int, str]) -> None:
    """Only reports that count are noted, not those that later ones have replaced."""
    before = {(line.session_id, line.response_id): line for line in old.lines}
    after = {(line.session_id, line.response_id): line for line in new.lines}
    for name in before.keys() | after.keys():
        was, now = before.get(name), after.get(name)
        if was and now and not differs(was, now):
            continue
        if was:
            merge(changes, {was.model: Change(old=was.amount)})
        if now:
            used = frozenset([prices[now.price]] if now.price else ())
            merge(changes, {now.model: Change(new=now.amount, prices=used)})


def merge(changes: Changes, more: Changes) -> None:
    for model, change in more.items():
        changes[model] = changes.get(model, Change()).plus(change)


def to_messages(changes: Changes) -> list[PriceChange]:
    return [
        PriceChange(
            model=model,
            reports=max(old.reports, new.reports),
            old_cost_usd=format_usd(old.cost) if old.priced else None,
            new_cost_usd=format_usd(new.cost) if new.priced else None,
            price=" and ".join(sorted(prices)),
            old_cost_complete=to_totals(old).cost_complete,
            new_cost_complete=to_totals(new).cost_complete,
        )
        for model, (old, new, prices) in sorted(changes.items())
    ]
