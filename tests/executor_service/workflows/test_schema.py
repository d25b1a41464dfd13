from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from executor_service.workflows.schema import schema_text, workflow_schema
from executor_service.workflows.yaml_text import parse_yaml

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def validator():
    Draft202012Validator.check_schema(workflow_schema())
    return Draft202012Validator(workflow_schema())


def test_the_committed_schema_is_current():
    assert (ROOT / "docs/workflow.schema.json").read_text() == schema_text(), (
        "run: python -m executor_service.workflows.schema > docs/workflow.schema.json"
    )


def test_real_workflows_fit_it(validator):
    files = list((ROOT / "tests/conformance").glob("*/.archon/workflows/*.yaml"))
    assert files
    for file in files:
        validator.validate(parse_yaml(file.read_text()))


@pytest.mark.parametrize(
    "node",
    [
        "{id: a}",
        "{id: a, bash: x, prompt: y}",
        "{id: a, bash: x, depend_on: []}",
        "{id: a, prompt: x, retry: {max_attempts: 6}}",
        "{id: a, loop_group: {max_iterations: 1, until: X, nodes: [{id: b}]}}",
    ],
)
def test_a_faulty_node_does_not(validator, node):
    assert not validator.is_valid(parse_yaml(f"name: w\nnodes: [{node}]"))
