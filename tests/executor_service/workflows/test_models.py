import pytest

from executor_service.workflows.loader import list_models

CONFIG = """
assistants: {codex: {model: codex-default}}
tiers: {large: {provider: codex, model: big, effort: xhigh}}
aliases: {"@far": {provider: pi, model: far}, "@near": {provider: openai, model: near}}
"""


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
        ("provider: codex", "model: small", "codex gpt-5.5 minimal"),
        ("provider: claude", "model: large", "codex big xhigh"),
        ("model: large\neffort: low", "", "codex big low"),
        ("modelReasoningEffort: low", "effort: max", "claude  max"),
        ("model: '@near'", "model: own", "openai own"),
        ("model: '@far'", "model: small", "claude haiku"),
    ],
)
def test_how_a_model_is_chosen(top, node, expected):
    assert chosen(top, node) == expected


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
        ("provider: pi", {"provider": "anthropic", "model": "large"}, "anthropic claude-opus-4-7"),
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
