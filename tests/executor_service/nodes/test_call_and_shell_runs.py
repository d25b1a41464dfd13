"""The three kinds of node that run a user's code, through the real command line and services."""

import pytest

from tests.support.process_trees import AWKWARD_TREE, AWKWARD_TREE_SIZE, alive, members
from tests.support.programs import require_program
from tests.support.runs import SHORT_LIMIT_MS, bash, figures, spend, write_workflow
from tests.support.waiting import wait_until

STEPS = """
import subprocess, time

def spend(context):
    print("noise")
    subprocess.run(["echo", "more noise"])
    context.report_usage(model="claude-sonnet-4-6", input_tokens=40, output_tokens=4)
    return {"text": "it's $(exit 1)\\0"}

def hang(context):
    context.report_usage(model="claude-sonnet-4-6", input_tokens=40, output_tokens=4)
    time.sleep(600)
"""


def test_values_and_usage_pass_through_every_kind(cli):
    require_program("bun")
    cli.write("steps.py", STEPS)
    cli.workflow(
        "kinds",
        r"""
        nodes:
          - {id: a, call: "steps:spend"}
          - {id: b, depends_on: [a], runtime: uv, script: "print('$a.output.text'[:-1])"}
          - {id: c, depends_on: [b], runtime: bun, script: "console.log(`$b.output`)"}
          - id: d
            depends_on: [c]
            bash: |
              echo '{"model": "claude-sonnet-4-6", "input_tokens": 60, "output_tokens": 6}' \
                >> "$RUNTALLY_USAGE_FILE"
              echo "<$c.output>"
        """,
    )
    run = cli.json("run", "kinds")
    assert run["nodes"]["d"]["output"] == "<it's $(exit 1)>"
    usage = run["usage"]
    assert (usage["input_tokens"], usage["cost_usd"], usage["complete"]) == (100, "0.00045", True)


@pytest.mark.installed_command
def test_a_function_that_outlasts_its_time_keeps_its_usage_as_a_lower_bound(cli):
    cli.write("steps.py", STEPS)
    write_workflow(cli, "slow", {"id": "a", "call": "steps:hang", "timeout": SHORT_LIMIT_MS})
    usage = cli.json("run", "slow", status=1)["usage"]
    assert (usage["input_tokens"], usage["complete"]) == (40, False)


def test_a_script_that_may_have_spent_unseen_is_a_lower_bound(cli):
    write_workflow(
        cli,
        "ends",
        bash("failed", spend(40, 4), "exit 1"),
        bash("killed", spend(40, 4), "kill -9 $$"),
        bash("killed-early", "kill -9 $$"),
        bash("garbled", 'echo "40 in, 4 out" >> "$RUNTALLY_USAGE_FILE"'),
    )
    finished = cli("run", "ends", "--json", status=1)
    assert {name: figures(node["usage"]) for name, node in finished.json["nodes"].items()} == {
        "failed": (40, 4, True),
        "killed": (40, 4, False),
        "killed-early": (None, None, False),
        "garbled": (None, None, False),
    }
    assert finished.stderr.count("input_tokens is nan") == 1


def test_killing_the_command_ends_its_nodes_processes(cli):
    cli.write("tree.sh", AWKWARD_TREE)
    cli.workflow("tree", "nodes: [{id: a, bash: . ./tree.sh}]")
    command = cli.spawn("run", "tree")
    tree = wait_until(lambda: members(cli.project, AWKWARD_TREE_SIZE))
    command.kill()
    wait_until(lambda: not alive(tree))
