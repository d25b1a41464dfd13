import math
from decimal import Decimal

import pytest

from executor_service.graph.usage import usage_from_fields


def test_figures_travel_as_reported_and_absent_ones_stay_unset():
    usage = usage_from_fields(
        {
            "model": "m",
            "input_tokens": 0,
            "output_tokens": -1.5,
            "cost_usd": Decimal("0.25"),
            "cache_read_tokens": None,
            "remainder": True,
        }
    )
    set_fields = {field.name: value for field, value in usage.ListFields()}
    assert set_fields == {"model": "m", "input_tokens": 0, "output_tokens": -1.5, "cost_usd": 0.25}


@pytest.mark.parametrize("value", ["40", True, [40], {}, 10**400, Decimal("sNaN")])
def test_what_is_not_a_number_becomes_nan(value):
    assert math.isnan(usage_from_fields({"input_tokens": value}).input_tokens)


def test_a_count_past_the_largest_is_not_rounded_down_to_it():
    assert usage_from_fields({"input_tokens": 2**53}).input_tokens == 2**53
    assert usage_from_fields({"input_tokens": 2**53 + 1}).input_tokens > 2**53
