"""What the plain APIs report of the fields that change a price, as the stand-in sends them."""

import pytest

from executor_service.providers.sellers import seller_of
from tests.support.calls import PLAIN_APIS, directive


async def only_report(ask, provider, model="m", **keys):
    (usage,) = (await ask(provider, directive(**keys), model=model)).responses.values()
    return usage


async def test_the_words_that_choose_a_price_are_passed_on(ask):
    terms = {"service_tier": "priority", "speed": "fast", "inference_geo": "us"}

    message = await only_report(ask, "anthropic", usage_extra=terms)
    chat = await only_report(ask, "openai", extra={"service_tier": "flex"})

    assert {name: getattr(message, name) for name in terms} == terms
    assert (chat.service_tier, chat.other_fees, message.other_fees) == ("flex", False, False)


@pytest.mark.parametrize("provider", PLAIN_APIS)
@pytest.mark.parametrize(
    ("cost", "is_byok", "upstream", "stated"),
    [(0, True, 0.45, 0.45), (0.05, True, 0.45, 0.5), (0.45, False, 0.45, 0.45), (0, True, None, 0)],
)
async def test_openrouter_s_cost_includes_what_the_user_s_own_key_paid(
    ask, provider, cost, is_byok, upstream, stated
):
    extra = {"cost": cost, "is_byok": is_byok}
    extra["cost_details"] = {"upstream_inference_cost": upstream}

    usage = await only_report(ask, provider, usage_extra=extra)

    assert (usage.seller, usage.cost_usd) == ("openrouter", stated)
    assert usage.HasField("cost_usd") is not usage.other_fees is (upstream is None)


@pytest.mark.parametrize(
    "extra", [{"cost_in_usd_ticks": 25 * 10**8}, {"cost": {"total_cost": 0.25}}]
)
async def test_other_forms_of_a_stated_cost(ask, extra):
    assert (await only_report(ask, "openai", usage_extra=extra)).cost_usd == 0.25


@pytest.mark.parametrize(
    "extra",
    [
        {"prompt_cache_hit_tokens": 8000, "prompt_cache_miss_tokens": 2000},
        {"prompt_cache_hit_tokens": 8000, "prompt_tokens_details": {"cached_tokens": 8000}},
        {"cached_tokens": 8000, "prompt_tokens_details": None},
        {"num_cached_tokens": 8000},
        {"cache_read_input_tokens": 8000},
        # A gateway that leaves the cache out of the prompt, but not out of the total.
        {"cache_read_input_tokens": 8000, "prompt_tokens": 2000},
    ],
)
async def test_cache_reads_under_each_server_s_name(ask, extra):
    usage = await only_report(ask, "openai", usage_extra=extra, **{"in": 10_000})

    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (10_000, 8000, 20)
    assert not usage.other_fees


@pytest.mark.parametrize(
    ("provider", "extra", "may_be_billed"),
    [
        ("openai", {"prompt_tokens_details": {"audio_tokens": 60}}, True),
        ("openai", {"completion_tokens_details": {"image_tokens": 10}}, True),
        ("openai", {"citation_tokens": 900, "num_search_queries": 2}, True),
        ("openai", {"search_context_size": "low"}, True),
        ("openai", {"prompt_audio_seconds": 4}, True),
        ("openai", {"num_sources_used": 0, "prompt_tokens_details": {"audio_tokens": 0}}, False),
        ("openai", {"queue_time": 0.1, "completion_tokens_per_sec": 400.5}, False),
        ("openai", {"completion_tokens_details": {"rejected_prediction_tokens": 5}}, False),
        ("anthropic", {"server_tool_use": {"web_search_requests": 1}}, True),
        ("anthropic", {"server_tool_use": {"web_fetch_requests": 1}}, False),
        ("anthropic", {"cache_creation": {"ephemeral_24h_input_tokens": 5}}, True),
        ("anthropic", {"iterations": [{"type": "new", "input_tokens": 5}]}, True),
    ],
)
async def test_a_field_without_a_price_makes_the_cost_a_lower_bound(
    ask, provider, extra, may_be_billed
):
    usage = await only_report(ask, provider, usage_extra=extra)

    assert (usage.input_tokens, usage.output_tokens, usage.partial) == (100, 20, False)
    assert usage.other_fees is may_be_billed


def entry(kind, input_tokens, output_tokens, **more):
    return {"type": kind, "input_tokens": input_tokens, "output_tokens": output_tokens, **more}


@pytest.mark.parametrize(
    ("iterations", "expected"),
    [
        ([entry("message", 40, 5), entry("message", 60, 15)], [("m", 100, 20)]),
        (
            [entry("compaction", 180_000, 3500), entry("message", 100, 20)],
            [("m", 100, 20), ("m", 180_000, 3500)],
        ),
        (
            [entry("message", 100, 20), entry("advisor_message", 800, 1600, model="wise")],
            [("m", 100, 20), ("wise", 800, 1600)],
        ),
        (
            [entry("message", 535, 7, model="m"), entry("fallback_message", 100, 20, model="next")],
            [("next", 100, 20), ("m", 535, 7)],
        ),
        ([entry("fallback_message", 100, 20, model="next")], [("next", 100, 20)]),
    ],
)
async def test_each_iteration_counts_once_at_its_own_model(ask, iterations, expected):
    call = await ask("anthropic", directive(usage_extra={"iterations": iterations}), model="m")

    reports = call.responses.values()
    assert [(u.model, u.input_tokens, u.output_tokens) for u in reports] == expected
    assert call.exact and not any(u.unbilled or u.other_fees for u in reports)


async def test_a_response_from_bedrock_keeps_the_name_with_its_region(ask):
    asked, answer = "us.anthropic.claude-opus-5", {"id": "msg_bdrk_01", "model": "claude-opus-5"}

    usage = await only_report(ask, "anthropic", asked, extra=answer)

    assert (usage.model, usage.seller, usage.model_assumed) == (asked, "aws", False)


@pytest.mark.parametrize(
    ("url", "seller"),
    [
        ("https://bedrock-runtime.us-east-1.amazonaws.com/openai/v1", "aws"),
        ("https://bedrock-mantle.us-east-1.api.aws/anthropic", "aws"),
        ("https://us-east5-aiplatform.googleapis.com/v1", "google"),
        ("https://team.openai.azure.com/openai/v1", "azure"),
        ("https://openrouter.ai/api/v1", "openrouter"),
        ("https://api.groq.com/openai/v1", "groq"),
        ("https://api.openai.com/v1", ""),
        ("https://not-openrouter.ai/openrouter.ai", ""),
    ],
)
def test_the_address_names_the_seller(url, seller):
    assert seller_of(base_url=url) == seller
