from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data import providers
from hypothesis import given, settings
from hypothesis import strategies as st

from accounting_service.ledger.money import from_usd
from accounting_service.ledger.reports import validate
from accounting_service.prices.book import PriceBook
from accounting_service.prices.catalog import list_price
from tests.support.ledger import usage

NOW = datetime(2027, 1, 5, tzinfo=UTC)
MODELS = sorted(
    {m.id for p in providers if p.model_match for m in p.models if list_price(m.id, NOW)}
)
BOOK = PriceBook({})


def check_against_calc_price(model, time, fresh, read, write, write_1h, text, reasoning):
    legs = {
        "input_tokens": fresh + read + write + write_1h,
        "output_tokens": text + reasoning,
        "cache_read_tokens": read,
        "cache_write_tokens": write + write_1h,
        "cache_write_1h_tokens": write_1h,
    }
    report = validate(usage(model=model, reasoning_tokens=reasoning, time=time, **legs), "r", 0)
    BOOK.price(report, {})
    theirs = genai_prices.Usage(output_reasoning_tokens=reasoning, **legs)
    right = genai_prices.calc_price(theirs, model, genai_request_timestamp=time).total_price
    assert report.amount.cost == from_usd(right), model


@settings(max_examples=600)
@given(
    st.sampled_from(MODELS),
    st.datetimes(datetime(2024, 1, 1), datetime(2028, 1, 1), timezones=st.just(UTC)),
    st.tuples(*[st.integers(0, 3000) | st.integers(0, 400_000)] * 6),
)
def test_a_cost_equals_that_of_calc_price(model, time, counts):
    check_against_calc_price(model, time, *counts)


def test_every_model_costs_as_in_calc_price_on_both_sides_of_its_tiers():
    assert len(MODELS) > 300
    for model in MODELS:
        for total in [
            5000,
            *(tier.above + n for tier in list_price(model, NOW).tiers for n in (0, 1)),
        ]:
            check_against_calc_price(model, NOW, total - 321, 300, 20, 1, 70, 11)


@pytest.mark.parametrize(
    ("name", "listed_as"),
    [
        ("claude-sonnet-4-5-20250929", "claude-sonnet-4-5"),
        ("claude-sonnet-4-5@20250929", "claude-sonnet-4-5"),
        ("claude-sonnet-4-20250514", "claude-sonnet-4-0"),
        ("claude-3-5-haiku-20241022", "claude-3-5-haiku-latest"),
        ("claude-3-5-sonnet-latest", "claude-3-5-sonnet"),
        ("Claude-Sonnet-4.6", "claude-sonnet-4-6"),
        ("claude-sonnet-4-6[1m]", "claude-sonnet-4-6"),
        ("gpt-5-codex", "gpt-5"),
        ("gpt-5-nano-2025-08-07", "gpt-5-nano"),
        ("gpt-5.2-20251211", "gpt-5.2"),
        ("gemini-2.5-pro-preview-05-06", "gemini-2.5-pro"),
        ("deepseek-r1-0528", "deepseek-r1"),
    ],
)
def test_snapshots_and_aliases_have_their_model_s_price(name, listed_as):
    assert list_price(name, NOW).source.endswith(f"/{listed_as}")


@pytest.mark.parametrize(
    "name",
    [
        "claude-sonnet-4-6-mini",
        "claude-sonnet-4-6-9999",
        "claude-sonnet-4-60",
        "claude-sonnet-4-6-mini-20260101",
        "claude-2000",
        "gpt-5-nano-turbo",
        "my-claude-v2-clone",
        "sonnet",
        "openai/gpt-oss-120b",
        "qwen/qwen3-32b",
        "us.anthropic.claude-sonnet-4-6-mini-v1:0",
        "arn:aws:bedrock:us-east-1:1:application-inference-profile/abc",
    ],
)
def test_a_similar_name_has_no_price(name):
    assert list_price(name, NOW) is None
