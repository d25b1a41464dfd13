"""What decides a response's price, besides its model, its time and its tokens."""

from typing import NamedTuple

from accounting_service.ledger.names import tidy_name
from runtally_api.accounting.v1.events_pb2 import Usage

# The fields that choose another rate for the same model and seller.
OPTIONS = ("service_tier", "speed", "inference_geo")

_ORDINARY_VALUES = frozenset(
    {"default", "standard", "auto", "on_demand", "global", "not_available"}
)
_DEARER_VALUES = frozenset({"priority", "fast", "ultrafast"})


class Terms(NamedTuple):
    """As in the Usage message. An ordinary value is empty. It is stored, so add fields last."""

    seller: str = ""
    service_tier: str = ""
    speed: str = ""
    inference_geo: str = ""
    unbilled: bool = False

    @property
    def options(self) -> dict[str, str]:
        """Those that are not ordinary."""
        return {option: value for option in OPTIONS if (value := getattr(self, option))}

    @property
    def named(self) -> dict[str, str]:
        """The seller too, if there is one."""
        return ({"seller": self.seller} if self.seller else {}) | self.options


ORDINARY = Terms()


def terms_of(usage: Usage) -> Terms | None:
    """None if they are ordinary."""
    words = usage.seller, usage.service_tier, usage.speed, usage.inference_geo
    if not usage.unbilled and not any(words):
        return None
    seller, service_tier, speed, inference_geo = map(tidy_term, words)
    terms = Terms(seller, service_tier, speed, inference_geo, usage.unbilled)
    return None if terms == ORDINARY else terms


def tidy_term(word: str) -> str:
    word = tidy_name(word).lower()
    return "" if word in _ORDINARY_VALUES else word


def never_cheaper(options: dict[str, str]) -> bool:
    """Whether a price without these options is a lower bound of the price with them."""
    return all(
        option == "inference_geo" or value in _DEARER_VALUES for option, value in options.items()
    )


def with_terms(model: str, terms: dict[str, str]) -> str:
    """Such as "gpt-5.5 [service_tier: flex]"."""
    listed = ", ".join(f"{key}: {value}" for key, value in terms.items())
    return tidy_name(f"{model} [{listed}]") if terms else model
