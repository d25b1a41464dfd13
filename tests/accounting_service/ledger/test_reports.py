import math

import pytest

from accounting_service.ledger.reports import validate
from accounting_service.ledger.sums import UNKNOWN
from runtally_api.accounting.v1.events_pb2 import Usage
from tests.support.ledger import usage

BAD_COUNTS = [math.nan, math.inf, -math.inf, -1, 1.5, 2.0**53 + 2, 1e300]


@pytest.mark.parametrize("count", [*BAD_COUNTS, None])
@pytest.mark.parametrize("leg", ["input_tokens", "output_tokens"])
def test_a_bad_input_or_output_leaves_the_whole_report_out(leg, count):
    report = validate(Usage(**{"input_tokens": 40, "output_tokens": 4, leg: count}), "r", 0)
    assert report.amount == UNKNOWN
    assert leg in report.problem


@pytest.mark.parametrize("count", [*BAD_COUNTS, 41])
@pytest.mark.parametrize(
    "leg", ["cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens", "reasoning_tokens"]
)
def test_another_bad_leg_is_left_out_alone(leg, count):
    report = validate(usage(40, 4, **{leg: count}), "r", 0)
    assert report.amount == validate(usage(40, 4), "r", 0).amount
    assert leg in report.problem


@pytest.mark.parametrize("cost", [math.nan, math.inf, -0.01, 1e300])
def test_a_bad_cost_is_left_out_alone(cost):
    report = validate(usage(40, 4, cost_usd=cost), "r", 0)
    assert (report.amount.input, report.stated_cost) == (40, None)
    assert "cost_usd" in report.problem


def test_cache_legs_together_fit_in_the_input():
    amount = validate(usage(40, 4, cache_read_tokens=30, cache_write_tokens=30), "r", 0).amount
    assert (amount.cache_read, amount.cache_write_reports) == (30, 0)


@pytest.mark.parametrize("count", [0, 2**53])
def test_the_ends_of_the_range_are_measurements(count):
    report = validate(usage(count, count, cache_read_tokens=0), "r", 0)
    assert (report.amount.input, report.amount.cache_read_reports, report.problem) == (count, 1, "")


def test_a_report_without_any_figure_is_unknown_but_not_wrong():
    report = validate(Usage(model="m-5", response_id="r"), "r", 0)
    assert (report.amount, report.problem) == (UNKNOWN, "")
