import json

from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs, spend, tokens

project = projects.project

ITEMS = """
nodes:
  - id: list
    bash: |
      echo '{"of": {"fruit": ["pear", "bad", "fig"]}, "style": "short"}'
"""
CHECK = f"""
inputs: {{fruit: {{required: true}}, style: {{}}}}
returns: pay
nodes:
  - id: pay
    output_format: {{type: object}}
    bash: |
      {spend(100, 10)}
      printf '{{"%s": "%s"}}' $INPUTS.fruit $INPUTS_STYLE
  - {{id: test, depends_on: [pay], when: "$INPUTS.fruit == 'bad'", bash: test -e mended}}
"""


def each(kind, settings=""):
    return f"""{ITEMS}
  - id: each
    depends_on: [list]
    {kind}: block
    with: {{style: $list.output.style}}
    fan_out: {{items: $list.output.of.fruit, as: fruit, {settings}}}
"""


async def test_an_included_block_runs_for_each_item_within_the_run(project):
    project.workflow("block", CHECK)
    run = await project.run(each("include"))
    failed = {"archon_failed": True, "error": "node each__test failed: exit status 1"}
    assert json.loads(outputs(run)["each"]) == [
        {"pear": "short"},
        failed | {"status": "failed"},
        {"fig": "short"},
    ]
    assert (run["status"], await project.children(run)) == ("completed", [])


async def test_a_resume_pays_for_no_item_again(project):
    project.workflow("block", CHECK)
    run = await project.run(each("include", "join: all_success, max_parallel: all"))
    assert "1 of 3 items did not complete; in item 2, node each__test failed" in run["error"]
    project.write("mended", "")
    run = await project.resume(run)
    assert json.loads(outputs(run)["each"])[1] == {"bad": "short"}
    assert tokens(run["usage"]) == (300, 30)


async def test_a_used_up_budget_is_not_passed_over_as_an_items_failure(project):
    project.workflow("block", CHECK)
    run = await project.run("budget: {max_work_units: 2}" + each("include"))
    assert (run["status"], tokens(run["usage"])) == ("failed", (100, 10))


async def test_items_and_children_can_each_ask_a_question(project):
    project.workflow(
        "block",
        """
        nodes:
          - {id: work, bash: echo $INPUTS_FRUIT >> worked}
          - {id: ask, depends_on: [work], wait: {attention: $INPUTS.fruit?}}
        """,
    )
    for kind in ("include", "workflow"):
        project.write("worked", "")
        run = await project.run(each(kind))
        for fruit in ("pear", "bad", "fig"):
            assert run["gate"]["message"] == f"{fruit}?"
            run = await project.decide(run, "approve", fruit.upper())
        answers = [answer["text"] for answer in json.loads(outputs(run)["each"])]
        assert answers == ["PEAR", "BAD", "FIG"]
        assert sorted(project.lines("worked")) == ["bad", "fig", "pear"]


async def test_a_fan_out_nests_in_a_group_and_in_another_block(project):
    project.workflow("leaf", "nodes: [{id: say, bash: echo $INPUTS.n$INPUTS.mark}]")
    project.workflow(
        "row",
        """
        nodes:
          - id: cells
            include: leaf
            with: {mark: $INPUTS.mark}
            fan_out: {items: $INPUTS.row, as: n}
        """,
    )
    run = await project.run("""
        nodes:
          - id: twice
            loop_group:
              max_iterations: 2
              until_bash: test -e once || ! touch once
              nodes:
                - {id: mark, bash: echo "$LOOP_PREV.mark.output!"}
                - id: rows
                  depends_on: [mark]
                  include: row
                  with: {mark: $mark.output}
                  fan_out: {items: "[[1, 2], [], [3]]", as: row}
    """)
    assert json.loads(outputs(run)["twice"]) == [["1!!", "2!!"], [], ["3!!"]]
