"""Reads the operator's price file. It works on YAML nodes, which keep lines and exact digits."""

from collections.abc import Collection
from datetime import date
from pathlib import Path
from typing import NamedTuple

import yaml

from accounting_service.ledger.money import parse_usd
from accounting_service.ledger.terms import OPTIONS, Terms, tidy_term, with_terms
from accounting_service.prices.rates import PER_MILLION, Price, Rates, Tier
from service_kit.errors import InvalidArgument

MAX_FILE_BYTES = 2**20
MAX_TIERS = 16

_LEGS = Rates._fields
_TERM_KEYS = ("seller", *OPTIONS)
_PRICE_KEYS = (*_LEGS, "from", "until", "tiers", *_TERM_KEYS)


class DatedPrice(NamedTuple):
    # Days in UTC, both included.
    first_day: date
    last_day: date
    price: Price
    terms: Terms


class _Mistake(Exception):
    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"{node.start_mark.line + 1}: {message}")


def parse_price_file(path: Path, content: bytes) -> dict[str, list[DatedPrice]]:
    """Each model's prices, first those that name most terms, then those that start latest."""
    if len(content) > MAX_FILE_BYTES:
        raise InvalidArgument(f"{path}: a price file may hold at most {MAX_FILE_BYTES} bytes")
    try:
        # The C parser overflows its stack on deep nesting.
        root = yaml.compose(content, yaml.SafeLoader)
        models = _fields(root, "the price file", ["models"]).get("models")
        return {
            model: _prices_of(f"{path.name}: {model}", node)
            for model, node in _fields(models, "models").items()
        }
    except _Mistake as mistake:
        raise InvalidArgument(f"{path}:{mistake}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidArgument(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise InvalidArgument(f"{path}: not text that YAML allows; save it as UTF-8") from None
    except RecursionError:
        raise InvalidArgument(f"{path}: the YAML is nested too deeply") from None


def _prices_of(source: str, node: yaml.Node) -> list[DatedPrice]:
    entries = node.value if isinstance(node, yaml.SequenceNode) else [node]
    prices = [_dated_price(source, entry) for entry in entries]
    prices.sort(key=_precedence, reverse=True)
    if len({(dated.terms, dated.first_day) for dated in prices}) < len(prices):
        raise _Mistake(node, "two prices of this model start together; give each its own `from`")
    return prices


def _precedence(dated: DatedPrice) -> tuple[int, bool, date]:
    return len(dated.terms.options), bool(dated.terms.seller), dated.first_day


def _dated_price(source: str, node: yaml.Node) -> DatedPrice:
    fields = _fields(node, "a price", _PRICE_KEYS)
    if "input" not in fields:
        raise _Mistake(node, "a price needs `input`, in USD per million tokens")
    first_day, last_day = _day(fields.get("from"), date.min), _day(fields.get("until"), date.max)
    if last_day < first_day:
        raise _Mistake(fields["until"], "`until` is before `from`")
    rates = _rates(fields)
    tiers = _tiers(fields["tiers"], rates) if "tiers" in fields else []
    seller, service_tier, speed, inference_geo = (
        tidy_term(_text(fields[key])) if key in fields else "" for key in _TERM_KEYS
    )
    terms = Terms(seller, service_tier, speed, inference_geo)
    source = with_terms(source, terms.named)
    if "from" in fields:
        source += f" from {first_day}"
    return DatedPrice(first_day, last_day, Price(source, _complete(rates), tiers), terms)


def _tiers(node: yaml.Node, rates: dict[str, int]) -> list[Tier]:
    if not isinstance(node, yaml.SequenceNode) or len(node.value) > MAX_TIERS:
        raise _Mistake(node, f"`tiers` must be a list of at most {MAX_TIERS}")
    tiers: list[Tier] = []
    for entry in node.value:
        fields = _fields(entry, "a tier", (*_LEGS, "above"))
        above = _text(fields["above"]).replace("_", "") if "above" in fields else ""
        if not above.isdecimal() or len(above) > 18:
            raise _Mistake(entry, "a tier needs `above`, a whole number of input tokens")
        if tiers and int(above) <= tiers[-1].above:
            raise _Mistake(entry, "tiers must be listed from the lowest `above` to the highest")
        rates = rates | _rates(fields)
        tiers.append(Tier(int(above), _complete(rates)))
    return tiers


def _rates(fields: dict[str, yaml.Node]) -> dict[str, int]:
    rates = {}
    for leg in fields.keys() & _LEGS:
        text = _text(fields[leg])
        per_million = parse_usd(text)
        if per_million is None or per_million % PER_MILLION:
            raise _Mistake(
                fields[leg],
                f"`{leg}` is {text[:40]!r}; give USD per million tokens as a plain number, "
                "such as 3.75, with at most 12 decimals",
            )
        rates[leg] = per_million // PER_MILLION
    return rates


def _complete(rates: dict[str, int]) -> Rates:
    return Rates(**{"reasoning": rates.get("output"), **rates})


def _day(node: yaml.Node | None, default: date) -> date:
    if node is None:
        return default
    try:
        return date.fromisoformat(_text(node))
    except ValueError:
        raise _Mistake(node, f"{_text(node)[:40]!r} is not a day; write YYYY-MM-DD") from None


def _fields(
    node: yaml.Node | None, what: str, allowed: Collection[str] | None = None
) -> dict[str, yaml.Node]:
    if node is None or node.tag.endswith(":null"):
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise _Mistake(node, f"{what} must be a mapping of `key: value` lines")
    fields = {}
    for key_node, value in node.value:
        key = _text(key_node)
        if allowed is not None and key not in allowed:
            raise _Mistake(key_node, f"unknown key {key[:40]!r}; {what} has {', '.join(allowed)}")
        if key in fields:
            raise _Mistake(key_node, f"{key[:40]!r} is given twice")
        fields[key] = value
    return fields


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _Mistake(node, "expected a single value, not a list or mapping")
    return str(node.value).strip()
