"""A key that limits or guards something either works or is a load error."""

from decimal import Decimal

import pytest

from executor_service.graph.model import Budget
from executor_service.workflows.loader import load_workflow
from service_kit.errors import InvalidArgument

BASH = "bash: x"
GATE = "approval: {message: x}"
LOOP = "prompt: x, until: X, max_iterations: 2"


def text_of(name, top, node):
    return f"name: {name}\n{top}\nnodes: [{{id: a, {node}}}]"


def load(top="", node=BASH, others=None, **options):
    return load_workflow({"w.yaml": text_of("w", top, node), **(others or {})}, "w", **options)


@pytest.mark.parametrize(
    ("top", "node", "named"),
    [
        ("budget: {max_cost: 1}", BASH, "max_cost"),
        ("budget: {usd: 1}", BASH, "usd"),
        ("budgte: {max_cost_usd: 1}", BASH, "budgte"),
        ("max_cost_usd: 1", BASH, "max_cost_usd"),
        ("maxBudgetUsd: 1", BASH, "maxBudgetUsd"),
        ("timeout: 1", BASH, "timeout"),
        ("denied_tools: [Bash]", BASH, "denied_tools"),
        ("worktree: true", BASH, "worktree"),
        ("worktree: {enable: true}", BASH, "enable"),
        ("mutates_checkout: no", BASH, "mutates_checkout"),
        ("webSearchMode: off", BASH, "webSearchMode"),
        ("evidence_policy: {require: true}", BASH, "require"),
        ("requires: [docker]", BASH, "requires"),
        ("inputs: {x: {required: yes}}", BASH, "required"),
        ("inputs: {x: {requierd: true}}", BASH, "requierd"),
        ("budget: {max_tokens: 1}\nbudget: {}", BASH, "budget"),
        ("", f"{BASH}, timout: 1", "timout"),
        ("", f"{BASH}, timeout_ms: 1", "timeout_ms"),
        ("", "call: m:f, idle_timeout: 1", "idle_timeout"),
        ("", f"{BASH}, dependsOn: []", "dependsOn"),
        ("", f"{BASH}, if: x", "if"),
        ("", f"{BASH}, wehn: x", "wehn"),
        ("", f"{BASH}, sandbox: {{}}", "sandbox"),
        ("", f"{BASH}, budget: {{}}", "budget"),
        ("", f"{BASH}, retry: {{max_attempts: 1, delay: 1000}}", "delay"),
        ("", "prompt: x, allowedTools: []", "allowedTools"),
        ("", "prompt: x, max_turns: 3", "max_turns"),
        ("", "prompt: x, permissionMode: plan", "permissionMode"),
        ("", f"{GATE}, mutates_checkout: false", "mutates_checkout"),
        ("", "prompt: x, thinking: {type: enabled, tokens: 9}", "tokens"),
        ("", "prompt: x, agents: {b: {description: x, prompt: x, tool: []}}", "tool"),
        ("", f"{GATE}, timeout: 1000", "timeout"),
        ("", f"{GATE}, idle_timeout: 1000", "idle_timeout"),
        ("", "approval: {message: x, timeout: 1000}", "timeout"),
        ("", "approval: {message: x, on_reject: {prompt: x}}, timeout: 1000", "timeout"),
        ("", "approval: {message: x, on_reject: {prompt: x, rounds: 1}}", "rounds"),
        ("", f"loop: {{{LOOP}, timeout: 1}}", "timeout"),
        ("", f"loop: {{{LOOP}, gate_message: x}}", "gate_message"),
        ("", f"loop: {{{LOOP}}}, interactive: true", "interactive"),
        ("", "workflow: w, timeout: 1", "timeout"),
        ("", "workflow: w, fan_out: {items: '[]', at_once: 1}", "at_once"),
    ],
)
def test_a_guard_that_would_do_nothing_is_refused(top, node, named):
    with pytest.raises(InvalidArgument, match=rf"w.yaml:\d+: .*`{named}`"):
        load(top, node)
    # A run that the first release started with this file goes on.
    assert f"`{named}`" in "".join(load(top, node, first_release=True).warnings)


@pytest.mark.parametrize("key", ["agent", "effort", "owner", "x-timeout", "_retry", "notes"])
def test_other_keys_only_warn(key):
    (warning,) = load(node=f"{BASH}, {key}: x").warnings
    assert "is ignored" in warning


@pytest.mark.parametrize("keys", ["max_spend_usd: 0.3", "max_spend_usd: 0.3, max_cost_usd: 2"])
def test_max_spend_usd_is_the_cost_limit(keys):
    assert load(f"budget: {{{keys}}}").budget == Budget(Decimal("0.3"))


def test_a_sub_workflows_idle_guard_refuses_its_parent():
    child = {"c.yaml": text_of("c", "budget: {usd: 1}", BASH)}
    with pytest.raises(InvalidArgument, match=r"c.yaml:2: unknown key `usd`"):
        load(node="workflow: c", others=child)


def test_a_sub_workflow_that_demands_a_worktree_never_gets_the_live_checkout():
    child = {"c.yaml": text_of("c", "worktree: {enabled: true}", BASH)}
    assert load(node="workflow: c", others=child).worktree is True
    assert load(node="workflow: c, isolation: worktree", others=child).worktree is None
    with pytest.raises(InvalidArgument, match="demands a worktree"):
        load("worktree: {enabled: false}", "workflow: c", child)


@pytest.mark.parametrize(
    ("block", "looser", "enough"),
    [
        ("budget: {max_cost_usd: 2}", "budget: {max_cost_usd: 3}", "budget: {max_spend_usd: 1}"),
        ("budget: {max_tokens: 2}", "budget: {max_cost_usd: 1}", "budget: {max_tokens: 2}"),
        ("max_parallel: 2", "", "max_parallel: 1"),
        ("worktree: {enabled: true}", "", "worktree: {enabled: true}"),
        ("evidence_policy: {required: true}", "", "evidence_policy: {required: true}"),
    ],
)
def test_the_caller_must_keep_a_blocks_guards(block, looser, enough):
    files = {"b.yaml": text_of("b", block, BASH)}
    with pytest.raises(InvalidArgument, match=f"the block's `{block.partition(':')[0]}`"):
        load(looser, "include: b", files)
    assert not load(enough, "include: b", files).warnings


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("budget: {max_cost_usd: 1}", "budget"),
        ("container: {enabled: true}", "container"),
        ("worktree: {enabled: true}", "enabled"),
        ("assistants: {codex: {sandboxMode: read-only}}", "sandboxMode"),
        ("assistants: {codex: {webSearchMode: off}}", "webSearchMode"),
        ("assistants: {claude: {settingSources: project}}", "settingSources"),
        ("aliases: {'@a': {provider: claude, model: m, maxBudgetUsd: 1}}", "maxBudgetUsd"),
    ],
)
def test_the_same_holds_in_the_config(config, named):
    with pytest.raises(InvalidArgument, match=f"`{named}`"):
        load(others={".archon/config.yaml": config})


def test_archons_own_config_still_loads():
    config = """
concurrency: {maxConversations: 3}
container: {image: x, memoryMb: 1, enabled: true}
assistants: {pi: {maxConcurrent: 1}, codex: {additionalDirectories: [x]}}
"""
    assert not load("container: {enabled: false}", others={".archon/config.yaml": config}).warnings
