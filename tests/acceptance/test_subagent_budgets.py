"""A budget sees what an agent's subagent spends while it runs."""

from decimal import Decimal

import pytest

from tests.support.runs import stops, write_workflow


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
