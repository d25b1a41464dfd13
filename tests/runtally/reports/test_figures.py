from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtally.reports import figures
from runtally.reports.run_view import NOTHING_KNOWN, NOTHING_SPENT
from runtally_api.accounting.v1.usage_pb2 import Totals

amounts = st.builds(lambda n, e: Decimal(n).scaleb(-e), st.integers(1, 10**15), st.integers(0, 24))


def totals(cost="0.00045", complete=True, cost_complete=True, **legs):
    legs = {"input_tokens": 1000, "output_tokens": 10} | legs
    return Totals(cost_usd=cost, complete=complete, cost_complete=cost_complete, **legs)


@pytest.mark.parametrize(
    ("amount", "text"),
    [
        ("0", "$0.00"),
        ("0.00045", "$0.00045"),
        ("0.000000003", "$0.000000003"),
        ("0.5", "$0.50"),
        ("4.6549", "$4.6549"),
        ("1234.567", "$1,234.57"),
    ],
)
def test_dollars(amount, text):
    assert figures.dollars(Decimal(amount)) == text


@given(amounts)
def test_a_cost_is_never_shown_as_zero_and_a_lower_bound_never_rounds_up(amount):
    exact = Decimal(figures.dollars(amount).lstrip("$").replace(",", ""))
    bound = Decimal(figures.dollars(amount, exact=False).removeprefix("≥$").replace(",", ""))
    assert abs(exact - amount) <= amount / 100
    assert amount * Decimal("0.99") <= bound <= amount


@pytest.mark.parametrize(
    ("usage", "line"),
    [
        (totals(), "1,000 in / 10 out, $0.00045"),
        (totals(cost_complete=False), "1,000 in / 10 out, ≥$0.00045 PARTIAL"),
        (totals(None, cost_complete=False), "1,000 in / 10 out, cost unknown PARTIAL"),
        (totals("1", False, False), "≥1,000 in / ≥10 out, ≥$1.00 PARTIAL"),
        (NOTHING_SPENT, "0 in / 0 out, $0.00"),
        (NOTHING_KNOWN, "usage unknown, cost unknown PARTIAL"),
        (None, "usage unknown, cost unknown PARTIAL"),
    ],
)
def test_unknown_zero_and_lower_bound_all_look_different(usage, line):
    assert figures.usage_line(usage) == line


def test_json_has_null_for_what_was_not_reported():
    assert figures.totals_json(totals(cache_read_tokens=0)) == {
        "input_tokens": 1000,
        "output_tokens": 10,
        "cache_read_tokens": 0,
        "cache_write_tokens": None,
        "reasoning_tokens": None,
        "cost_usd": "0.00045",
        "complete": True,
        "cost_complete": True,
    }


def test_a_ratio_is_marked_if_either_side_is_short():
    exact, short = totals("1"), totals("4", False, False, cache_read_tokens=250)
    assert str(figures.cost_share(exact, totals("4"))) == "25.0%"
    assert str(figures.cost_share(exact, short)) == "25.0% PARTIAL"
    assert str(figures.cost_share(totals("0.0001"), exact)) == "<0.1%"
    assert str(figures.cost_share(NOTHING_SPENT, NOTHING_SPENT)) == "n/a"
    assert figures.cache_hit_rate(short).json() == {"value": 0.25, "complete": False}
    assert str(figures.cache_hit_rate(exact)) == "unknown"
