"""What the plain APIs' odd replies cost, and which are retried, through the real command line."""

import json
from decimal import Decimal

from tests.support.calls import directive

GPT = {"provider": "openai", "model": "gpt-5.5"}
HAIKU = {"provider": "anthropic", "model": "claude-haiku-4-5"}
LARGE = {"in": 100_000, "out": 10_000}
OWN_KEY = {"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.45}}
COMPACTION = {"type": "compaction", "input_tokens": 5000, "output_tokens": 300}

# By node: whom it calls, what the reply is like, its cost, and whether that is exact.
COSTS = {
    "priority": (GPT, LARGE | {"extra": {"service_tier": "priority"}}, "2", True),
    "flex": (GPT, LARGE | {"extra": {"service_tier": "flex"}}, "0.4", True),
    "own_key": (GPT | {"model": "openai/gpt-5.5"}, {"usage_extra": OWN_KEY}, "0.45", True),
    "cache": (
        GPT,
        {"in": 10_000, "usage_extra": {"prompt_cache_hit_tokens": 8000}},
        "0.0146",
        True,
    ),
    "searched": (GPT, {"usage_extra": {"num_search_queries": 1}}, "0.0011", False),
    "compacted": (HAIKU, {"usage_extra": {"iterations": [COMPACTION]}}, "0.0067", True),
    "refused": (HAIKU, {"stop": "refusal", "out": 0}, "0", True),
    "refused_later": (HAIKU, {"stop": "refusal"}, "0.0002", True),
}


def run_nodes(cli, nodes):
    cli.workflow("calls", f"nodes: {json.dumps(nodes)}")
    cli.make_repository()
    return cli.json("run", "calls", status=1)["nodes"]


def test_each_reply_costs_what_its_provider_charges(cli):
    nodes = [
        {"id": name, "prompt": directive(**reply), **callee}
        for name, (callee, reply, _, _) in COSTS.items()
    ]

    used = {name: node["usage"] for name, node in run_nodes(cli, nodes).items()}

    assert {
        name: (Decimal(str(u["cost_usd"])), u["cost_complete"]) for name, u in used.items()
    } == {name: (Decimal(cost), exact) for name, (_, _, cost, exact) in COSTS.items()}


def test_retries_go_by_kind_and_wait_as_long_as_asked(cli, model_server):
    def error(message):
        return {"fail_body": {"error": {"message": message}}}

    replies = {
        "limited": {"fail": 429, "fail_times": 1, "retry_after": 3, **error("try again in 401ms")},
        "broke_off": {"error": "api_error", "error_times": 1},
        "rejected": {"fail": 400, **error("unknown parameter: timeout")},
        "long_wait": {"fail": 429, "retry_after": 3600},
    }
    retry = {"max_attempts": 1, "delay_ms": 1000}
    nodes = [
        {"id": name, "prompt": directive(tag=name, **reply), "retry": retry, **HAIKU}
        for name, reply in replies.items()
    ]

    ended = run_nodes(cli, nodes)

    assert {name: (ended[name]["state"], len(model_server.requests(name))) for name in replies} == {
        "limited": ("completed", 2),
        "broke_off": ("completed", 2),
        "rejected": ("failed", 1),
        "long_wait": ("failed", 1),
    }
    first, second = model_server.requests("limited")
    assert second["started_at"] - first["started_at"] >= 3
    assert "asked to wait 3600 s" in ended["long_wait"]["error"]
