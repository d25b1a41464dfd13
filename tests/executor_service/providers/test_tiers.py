"""The built-in tiers name today's models."""

import pytest
from genai_prices import Usage, calc_price

from executor_service.providers import PROVIDERS
from tests.support.calls import PLAIN_APIS, directive


async def test_anthropics_tiers_are_the_models_that_claude_code_means(ask):
    for name, tier in PROVIDERS["claude"].tiers.items():
        (usage,) = (await ask("claude", directive(), model=tier.model)).responses.values()

        assert usage.model == PROVIDERS["anthropic"].tiers[name].model


async def test_codexs_tier_is_its_default_model(ask, sent):
    tier = PROVIDERS["codex"].tiers["large"]
    await ask("codex", directive(), model=tier.model, effort=tier.effort)
    await ask("codex", directive(), model="")

    assert sent[0]["model"] == sent[1]["model"] and sent[0]["reasoning"]["effort"] == "high"


@pytest.mark.parametrize("provider", PLAIN_APIS)
def test_each_tier_has_a_price_above_the_last(provider):
    prices = [
        calc_price(Usage(input_tokens=1000), tier.model, provider_id=provider).total_price
        for tier in PROVIDERS[provider].tiers.values()
    ]

    assert 0 < prices[0] < prices[1] < prices[2]
