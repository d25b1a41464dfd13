"""What the real agents spend is priced rightly, and held to a budget."""

from decimal import Decimal
from pathlib import Path

import pytest

from tests.support.runs import states, stops, write_workflow


# Each of the subagent's 21 responses costs $0.18, nearly all of it for output.
@pytest.mark.parametrize(
    ("provider", "model", "output_tokens"),
    [("claude", "claude-sonnet-4-6", 12_000), ("codex", "gpt-6.2-sol", 18_000)],
)
def test_a_subagent_is_stopped_within_two_responses(
    provider, model, output_tokens, cli, model_server
):
    # The delay is the time that a stop has to arrive before another response does.
    script = f"subagent=1 sub_tools=20 sub_out={output_tokens} sub_delay_ms=700"
    node = {"id": "a", "prompt": f"[[model {script}]]", "provider": provider, "model": model}
    write_workflow(cli, "w", node)

    failed = cli.json("run", "w", "--max-cost", "0.50", status=1)

    assert stops(failed) == [("a", "stopped", "budget")]
    assert 3 <= len(model_server.requests(".sub")) <= 5
    assert Decimal("0.54") <= Decimal(failed["usage"]["cost_usd"]) <= Decimal("0.90")


def test_codexs_fast_tier_has_its_own_price(cli, model_server, scrubbed_env):
    config = Path(scrubbed_env["HOME"], ".codex", "config.toml")
    config.write_text(f'service_tier = "fast"\n{config.read_text()}')
    node = {"id": "a", "prompt": "[[model in=100000 out=10000]]"}
    write_workflow(cli, "w", node, provider="codex", model="gpt-5.5")

    run = cli.json("run", "w")

    assert states(run) == {"a": "completed"}
    assert Decimal(run["usage"]["cost_usd"]) == 2 and run["usage"]["cost_complete"]
