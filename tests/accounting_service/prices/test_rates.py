from pathlib import Path

import pytest

from accounting_service.ledger.reports import validate
from accounting_service.ledger.sums import to_totals
from accounting_service.prices.book import PriceBook
from accounting_service.prices.price_file import parse_price_file
from tests.support.ledger import PRICES, at, figures, usage

DATED = """\
  claude-sonnet-4-6:
    - {from: 2027-01-04, until: 2027-01-05, input: 1, output: 0}
    - {from: 2027-01-05, until: 2027-01-05, input: 2, output: 0}
"""
BOOK = PriceBook(parse_price_file(Path("prices.yaml"), (PRICES + DATED).encode()))


def priced(used):
    report = validate(used, "r", 0)
    BOOK.price(report, {})
    return report


@pytest.mark.parametrize(
    ("model", "tokens", "more", "cost"),
    [
        ("m-5", (10_000, 500), {"cache_read_tokens": 8000, "reasoning_tokens": 300}, "$0.0159"),
        ("m-5", (0, 1000), {"reasoning_tokens": 800}, "$0.015"),
        (
            "m-5",
            (10**6, 0),
            {"cache_write_tokens": 10**6, "cache_write_1h_tokens": 400_000},
            "$4.65",
        ),
        ("m-5-mini", (40, 4), {}, "$?"),
        ("m-5-mini", (0, 0), {}, "$0"),
        ("tiered", (250_000, 0), {"cache_read_tokens": 200_000}, "$0.42"),
        ("tiered", (200_000, 0), {}, "$0.6"),
        ("tiered", (200_001, 1000), {}, "$1.215006"),
        # A stated cost counts only where no price is known.
        ("m-5", (40, 4), {"cost_usd": 9}, "$0.00018"),
        ("m-5-mini", (40, 4), {"cost_usd": 0.1 + 0.2}, "$0.3"),
        ("no-cache-rates", (1100, 0), {"cache_read_tokens": 100}, ">=$0.003"),
        ("m-5", (1000, 0), {"cache_read_tokens": -1}, ">=$0.003"),
        # A remainder is a sum of responses of unknown sizes.
        ("tiered", (150_000, 0), {"remainder": True}, "$0.45"),
        ("tiered", (300_000, 0), {"remainder": True}, ">=$0.9"),
        ("m-5", (1000, 0), {"remainder": True, "cache_write_tokens": 1000}, ">=$0.00375"),
        ("m-5", (1000, 0), {"remainder": True, "cache_write_tokens": 0}, "$0.003"),
    ],
)
def test_what_a_response_costs(model, tokens, more, cost):
    report = priced(usage(*tokens, model=model, **more))
    assert figures(to_totals(report.amount)) == f"{tokens[0]}/{tokens[1]} {cost}"


@pytest.mark.parametrize(
    ("time", "dollars"),
    [("03T23:59:59", 3), ("04T00:00:00", 1), ("05T23:59:59", 2), ("06T00:00:00", 3)],
)
def test_the_file_overrides_the_list_price_on_its_days(time, dollars):
    report = priced(usage(100_000, 0, model="claude-sonnet-4-6", time=at(f"2027-01-{time}")))
    assert to_totals(report.amount).cost_usd == f"0.{dollars}"
