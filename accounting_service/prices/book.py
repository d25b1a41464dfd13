"""Chooses each report's price: the operator's file, else genai-prices, else a stated cost."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from accounting_service.ledger.periods import MINUTE, to_datetime
from accounting_service.ledger.reports import Report
from accounting_service.prices.rates import STATED_DESCRIPTION, Price, set_cost

if TYPE_CHECKING:
    from accounting_service.prices.price_file import DatedPrice


class PriceBook:
    def __init__(self, own_prices: Mapping[str, Sequence["DatedPrice"]]) -> None:
        self._own_prices = own_prices
        # Prices change on whole minutes at most.
        self._in_minute = lru_cache(maxsize=4096)(self._look_up)

    def has_price(self, model: str, time: int) -> bool:
        return self._in_minute(model, time // MINUTE) is not None

    def price(self, report: Report, descriptions: dict[int, str]) -> None:
        """Sets the cost of a new report, and adds the price that it names to `descriptions`."""
        if report.amount.reports:
            price = self._in_minute(report.model, report.time // MINUTE)
            set_cost(report, price)
            if report.price:
                descriptions[report.price] = price.description if price else STATED_DESCRIPTION

    def price_again(self, report: Report, descriptions: dict[int, str]) -> Report:
        amount = replace(report.amount, priced=0, cost=0, unpriced=0, roughly_priced=0)
        again = replace(report, amount=amount, price=0, unpriced="", base_cost=None)
        self.price(again, descriptions)
        return again

    def _look_up(self, model: str, minute: int) -> Price | None:
        time = to_datetime(minute * MINUTE)
        for dated in self._own_prices.get(model, ()):
            if dated.first_day <= time.date() <= dated.last_day:
                return dated.price
        if not model:
            return None
        from accounting_service.prices.catalog import list_price

        return list_price(model, time)
