import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def examples(cli):
    shutil.copytree(EXAMPLES, cli.project, dirs_exist_ok=True)
    return cli


def test_demo_fails_resumes_and_leaves_nothing_behind(examples):
    before = sorted(examples.project.rglob("*"))
    printed = examples.spawn(program=[examples.project / "demo.sh"], cwd="/").finish().stdout
    first, second = printed.split("$ runtally resume last")
    assert "sample usage" in first
    assert "the first try always fails" in first
    assert "100 in / 10 out, $0.00045" in second
    assert sorted(examples.project.rglob("*")) == before
    assert not examples.home.exists()


def test_every_workflow_is_valid_without_warnings(examples):
    assert len(examples.json("validate", "--strict")) == 4


def test_agent_workflow_matches_the_bill(examples, model_server):
    question = "What is this? [[model in=40 out=4]]"
    run = examples.json("run", "explain", question)
    assert model_server.billed() == (40 + 10, 4 + 5)
    assert (run["usage"]["input_tokens"], run["usage"]["output_tokens"]) == model_server.billed()
    assert run["usage"]["cost_complete"]


@pytest.mark.parametrize(
    ("script", "last_lines"),
    [
        ("resume_a_run.py", "exactly 100 in, 10 out, $0.00045\n"),
        ("many_runs.py", "Hello, Ada\nHello, Grace\nHello, Edsger\n"),
    ],
)
def test_python_client(examples, script, last_lines):
    done = examples.spawn(f"python/{script}", program=[sys.executable]).finish()
    assert done.stdout.endswith(last_lines)
    assert done.stderr == ""
