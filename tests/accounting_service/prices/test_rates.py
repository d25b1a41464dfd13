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
  contract:
    - {input: 1, output: 0}
    - {service_tier: Flex, input: 0.5, output: 0}
    - {service_tier: flex, inference_geo: us, input: 0.6, output: 0}
    - {seller: aws, input: 2, output: 0}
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


@pytest.mark.parametrize(
    ("model", "terms", "cost"),
    [
        ("gpt-5.5", {"service_tier": "default", "inference_geo": "not_available"}, "$0.8"),
        ("gpt-5.5", {"service_tier": "fast"}, "$2"),
        ("gpt-5.5", {"service_tier": "priority"}, "$2"),
        ("gpt-5.5", {"service_tier": "flex"}, "$0.4"),
        ("gpt-5.5", {"service_tier": "batch"}, "$0.4"),
        ("claude-opus-5-5", {"speed": "standard", "inference_geo": "global"}, "$0.6"),
        ("claude-opus-5-5", {"speed": "fast"}, "$1.2"),
        ("claude-opus-5-5", {"inference_geo": "us"}, "$0.66"),
        ("claude-opus-5-5", {"speed": "fast", "inference_geo": "us"}, "$1.32"),
        ("claude-opus-5-5", {"unbilled": True}, "$0"),
        ("claude-opus-5-5", {"unbilled": True, "other_fees": True}, ">=$0"),
        # An option without a known price: the ordinary price is a bound only if it is no cheaper.
        ("claude-sonnet-4-6", {"speed": "fast"}, ">=$0.45"),
        ("gpt-5.5", {"service_tier": "flex", "inference_geo": "eu"}, ">=$0.4"),
        ("gpt-5.5", {"service_tier": "thrifty"}, "$?"),
        ("gpt-5.5", {"service_tier": "flex", "time": at("2026-06-01T00:00:00")}, "$?"),
        ("gpt-5.5", {"service_tier": "flex", "seller": "azure"}, "$?"),
        # Resellers.
        ("gpt-5.5", {"seller": "azure"}, "$0.8"),
        ("gpt-5.5", {"seller": "a-stranger"}, "$?"),
        ("us.anthropic.claude-opus-4-6-v1", {}, "$0.825"),
        ("global.anthropic.claude-opus-4-6-v1[1m]", {}, "$0.75"),
        ("global.anthropic.claude-opus-5-5", {}, "$0.6"),
        ("eu.anthropic.claude-haiku-4-5-20251001-v1:0", {}, "$0.165"),
        ("arn:aws:bedrock:us-east-1:1:inference-profile/us.amazon.nova-pro-v1:0", {}, "$0.112"),
        ("claude-haiku-4-5", {"seller": "aws"}, "$0.165"),
        ("claude-opus-4-6", {"seller": "aws"}, "$0.825"),
        ("claude-haiku-4-5@20251001", {}, "$0.15"),
        ("claude-opus-4-1@20250805", {}, "$2.25"),
        ("claude-3-5-sonnet-v2@20241022", {}, "$0.45"),
        ("anthropic/claude-sonnet-4.5", {}, "$0.45"),
        # Stated costs.
        ("openai/gpt-5", {"cost_usd": 0.45}, "$0.45"),
        ("qwen/qwen3-32b", {"seller": "openrouter", "cost_usd": 0.45}, "$0.45"),
        ("openai/gpt-5", {"cost_usd": 0}, "$0.225"),
        ("m-5-mini", {"cost_usd": 0}, "$?"),
        ("m-5-mini", {"cost_usd": 0, "unbilled": True}, "$0"),
        # The price file.
        ("contract", {"seller": "azure"}, "$0.1"),
        ("contract", {"seller": "aws"}, "$0.2"),
        ("contract", {"service_tier": "flex"}, "$0.05"),
        ("contract", {"service_tier": "flex", "inference_geo": "us"}, "$0.06"),
        ("contract", {"service_tier": "flex", "inference_geo": "eu"}, ">=$0.05"),
        ("contract", {"service_tier": "priority"}, ">=$0.1"),
        ("contract", {"service_tier": "batch"}, "$?"),
    ],
)
def test_the_terms_of_a_sale_choose_its_price(model, terms, cost):
    used = usage(100_000, 10_000, model=model, **{"time": at("2027-01-02T00:00:00"), **terms})
    report = priced(used)
    assert figures(to_totals(report.amount)) == f"100000/10000 {cost}"
    assert BOOK.price_again(report, {}) == report
