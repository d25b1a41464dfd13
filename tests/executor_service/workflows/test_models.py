import pytest

from executor_service.providers import PROVIDERS
from executor_service.workflows.loader import list_models, load_workflow
from service_kit.errors import InvalidArgument

CONFIG = """
assistants: {codex: {model: codex-default}}
tiers: {large: {provider: codex, model: big, effort: xhigh}}
aliases: {"@far": {provider: pi, model: far}, "@near": {provider: openai, model: near}}
"""


def tier_model(provider, tier):
    return PROVIDERS[provider].tiers[tier].model


def chosen(top, node, **override):
    files = {
        "w.yaml": f"name: w\n{top}\nnodes: [{{id: a, prompt: x, {node}}}]",
        ".archon/config.yaml": CONFIG,
    }
    (use,) = list_models(files, "w", **override)
    return f"{use.provider} {use.model} {use.effort}".strip()


@pytest.mark.parametrize(
    ("top", "node", "expected"),
    [
        ("", "", "claude"),
        ("model: m", "", "claude m"),
        ("model: m", "model: own", "claude own"),
        ("model: m", "provider: codex", "codex codex-default"),
        ("", "model: small", "claude haiku"),
        ("provider: codex", "model: small", f"codex {tier_model('codex', 'small')} minimal"),
        ("provider: claude", "model: large", "codex big xhigh"),
        ("model: large\neffort: low", "", "codex big low"),
        ("modelReasoningEffort: low", "effort: max", "claude  max"),
        ("model: '@near'", "model: own", "openai own"),
        ("model: '@far'", "model: small", "claude haiku"),
        ("", "model: ['@unset', '@near', '@far', small]", "openai near"),
        ("model: ['@unset', small]", "effort: ultra", "claude haiku ultra"),
    ],
)
def test_how_a_model_is_chosen(top, node, expected):
    assert chosen(top, node) == expected


def test_a_list_of_models_holds_only_aliases_before_its_last():
    with pytest.raises(InvalidArgument, match="`opus` would always be chosen"):
        chosen("", "model: [opus, sonnet]")


@pytest.mark.parametrize(
    ("node", "override", "expected"),
    [
        ("provider: pi, model: theirs", {"provider": "codex"}, "codex codex-default"),
        ("model: '@far'", {"provider": "claude"}, "claude"),
        ("model: own", {"provider": "claude"}, "claude own"),
        ("model: large", {"provider": "claude"}, "claude opus"),
        ("model: '@unknown'", {"model": "m"}, "claude m"),
        ("provider: codex, model: own", {"model": "m"}, "codex m"),
        ("provider: pi", {"model": "@near"}, "openai near"),
        (
            "provider: pi",
            {"provider": "anthropic", "model": "large"},
            f"anthropic {tier_model('anthropic', 'large')}",
        ),
    ],
)
def test_an_override_replaces_the_choice(node, override, expected):
    assert chosen("", node, **override) == expected


def test_groups_blocks_loops_and_children_have_their_own_models():
    files = {
        "w.yaml": """
            name: w
            model: top
            nodes:
              - id: group
                model: of-group
                loop_group: {max_iterations: 1, until: X, nodes: [{id: a, prompt: x}]}
              - {id: loop, model: of-loop, loop: {max_iterations: 1, until: X, prompt: x}}
              - {id: block, include: other}
              - {id: child, workflow: other}
        """,
        "other.yaml": "name: other\nmodel: of-other\nnodes: [{id: a, prompt: x}]",
    }
    assert [(use.workflow, use.node, use.model) for use in list_models(files, "w")] == [
        ("w", "group.a", "of-group"),
        ("w", "loop", "of-loop"),
        ("w", "block__a", "of-other"),
        ("other", "a", "of-other"),
    ]


@pytest.mark.parametrize(
    ("top", "node", "override"),
    [
        ("", "provider: codex", {"model": "haiku"}),
        ("", "provider: openai", {"model": "claude-sonnet-4-6"}),
        ("", "", {"model": "gpt-5.5"}),
        ("", "", {"provider": "codex", "model": "Opus[1m]"}),
        ("", "", {"provider": "anthropic", "model": "haiku"}),
        ("provider: codex", "model: sonnet", {}),
        ("", "provider: codex, model: claude-haiku-4-5", {}),
        ("model: o3", "", {}),
    ],
)
def test_a_model_of_another_provider_is_refused(top, node, override):
    with pytest.raises(InvalidArgument, match=r"node `a`: .* is a model of \w+, and this node"):
        chosen(top, node, **override)


def test_such_a_model_is_refused_in_a_sub_workflow_too():
    files = {
        "w.yaml": "name: w\nnodes: [{id: a, prompt: x}, {id: b, workflow: c}]",
        "c.yaml": "name: c\nnodes: [{id: n, prompt: x, provider: codex}]",
    }
    with pytest.raises(InvalidArgument, match="node `n`: `--model haiku` is a model of claude"):
        list_models(files, "w", model="haiku")


@pytest.mark.parametrize(
    ("provider", "model"),
    [("openai", "claude-sonnet-4-6"), ("codex", "anthropic/claude-x"), ("claude", "gpt-oss:20b")],
)
def test_a_gateways_model_is_let_through(provider, model):
    assert chosen("", f"provider: {provider}, model: '{model}'") == f"{provider} {model}"


def test_a_model_that_is_not_inherited_is_explained():
    said = "does not inherit the model `claude-haiku-4-5`, which is set for claude"
    with pytest.raises(InvalidArgument, match=f"set `model` here, since .*{said}"):
        chosen("model: claude-haiku-4-5", "provider: anthropic")
    text = "name: w\nmodel: claude-haiku-4-5\nnodes: [{id: a, prompt: x, provider: codex}]"
    (warning,) = load_workflow({"w.yaml": text}, "w").warnings
    assert said in warning


def test_a_model_for_one_node_reaches_its_body_and_no_other_node():
    body = "{until: DONE, max_iterations: 1, nodes: [{id: a, prompt: x}]}"
    files = {"w.yaml": f"name: w\nnodes: [{{id: g, loop_group: {body}}}, {{id: b, prompt: x}}]"}

    def digests(**options):
        nodes = load_workflow(files, "w", **options).graph.nodes
        return nodes["g"].digest, nodes["b"].digest

    all_opus, all_haiku = digests(model="opus"), digests(model="haiku")
    assert all_opus[0] != all_haiku[0]
    assert digests(model="opus", node_models={"g": "haiku"}) == (all_haiku[0], all_opus[1])
