"""Chooses each report's price: the operator's file, else genai-prices, else a stated cost."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec.structs import replace

from accounting_service.ledger.periods import MINUTE, to_datetime
from accounting_service.ledger.reports import Report
from accounting_service.ledger.terms import ORDINARY, Terms
from accounting_service.prices.rates import (
    STATED_DESCRIPTION,
    UNBILLED,
    Price,
    apart_from,
    set_cost,
)
from accounting_service.prices.sellers import OPENROUTER, seller_in

if TYPE_CHECKING:
    from accounting_service.prices.price_file import DatedPrice


class PriceBook:
    def __init__(self, own_prices: Mapping[str, Sequence["DatedPrice"]]) -> None:
        self._own_prices = own_prices
        # Prices change on whole minutes at most.
        self._in_minute = lru_cache(maxsize=4096)(self._look_up)

    def needs_list(self, model: str) -> bool:
        return model not in self._own_prices

    def has_price(self, model: str, time: int) -> bool:
        """Whether a call of the model can have a price. Its terms are not known in advance."""
        all_terms = {ORDINARY, *(own.terms for own in self._own_prices.get(model, ()))}
        return any(self._in_minute(model, terms, time // MINUTE, False) for terms in all_terms)

    def price(self, report: Report, descriptions: dict[int, str]) -> None:
        """Sets the cost of a new report, and adds the price that it names to `descriptions`."""
        if report.amount.reports:
            terms, minute = report.terms or ORDINARY, report.time // MINUTE
            price = self._in_minute(report.model, terms, minute, bool(report.stated_cost))
            set_cost(report, price)
            if report.price:
                descriptions[report.price] = price.description if price else STATED_DESCRIPTION

    def price_again(self, report: Report, descriptions: dict[int, str]) -> Report:
        amount = replace(report.amount, priced=0, cost=0, unpriced=0, roughly_priced=0)
        again = replace(report, amount=amount, price=0, unpriced="", base_cost=None)
        self.price(again, descriptions)
        return again

    def _look_up(self, model: str, terms: Terms, minute: int, states_cost: bool) -> Price | None:
        """None if there is no price, or if the stated cost is better than a price."""
        if terms.unbilled:
            return UNBILLED
        time = to_datetime(minute * MINUTE)
        seller, options = terms.seller or seller_in(model), terms.options
        for own in self._own_prices.get(model, ()):
            if (
                own.first_day <= time.date() <= own.last_day
                and own.terms.seller in ("", seller)
                and own.terms.options.items() <= options.items()
            ):
                return apart_from(own.price, dict(options.items() - own.terms.options.items()))
        # OpenRouter's rate depends on the host that it chose, and it states what it charged.
        if not model or (states_cost and seller == OPENROUTER):
            return None
        from accounting_service.prices.catalog import list_price

        return list_price(model, time, terms)
