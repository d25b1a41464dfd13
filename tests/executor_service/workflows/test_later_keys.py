"""What the loader says of the keys that Archon added after 0.9.0."""

import pytest

from executor_service.workflows.loader import load_workflow
from service_kit.errors import InvalidArgument

BLOCK = "name: block\ninputs: {x: {required: true}}\nnodes: [{id: n, bash: echo}]"
GROUP = "loop_group: {until: DONE, max_iterations: 1, nodes: [{id: b, bash: x}]}"


def load(top, node):
    text = f"name: w\n{top}\nnodes:\n- {{id: first, bash: x}}\n- {{id: a, {node}}}"
    return load_workflow({"w.yaml": text, "block.yaml": BLOCK}, "w")


@pytest.mark.parametrize(
    ("top", "node", "warning"),
    [
        ("deprecated: {message: Use v2.}", "bash: x", "workflow w is deprecated: Use v2."),
        ("", "prompt: x, mcp: {path: m.json, optional: true}", "without these optional MCP"),
        ("", "prompt: x, mcp: {path: m.json}", "the node fails if it is reached"),
        ("", "bash: 'x # as in $node-id.output'", "names no node"),
        ("", "bash: cat $TYPED_ARTIFACTS_FILE", "which only Archon provides"),
    ],
)
def test_warnings(top, node, warning):
    (only,) = load(f"requires: [github]\n{top}", node).warnings
    assert warning in only


@pytest.mark.parametrize(
    ("top", "node", "error"),
    [
        ("budget: {max_work_units: 3}", "workflow: block", "cannot count a sub-run"),
        ("", "prompt: x, provider: codex, plugins: [a@b]", "cannot enforce `plugins`"),
        ("", "prompt: x, on_timeout: skip", "it belongs on bash, script nodes"),
        ("", f"timeout: 5, {GROUP}", "limits only its `until_bash`"),
        ("", "include: block, fan_out: {items: '[]'}", "needs `as`"),
        ("", "include: block, fan_out: {items: '[]', as: y}", "has no input `y`"),
        ("", "include: w, fan_out: {items: '[]', as: y}", "includes form a cycle"),
        ("", "include: block, fan_out: {items: $first.output, as: x}", "`depends_on`"),
        ("", "call: m:f, with: {a: $first.execution.checkoutStart}", "is not supported"),
    ],
)
def test_errors(top, node, error):
    with pytest.raises(InvalidArgument, match=error):
        load(top, node)
