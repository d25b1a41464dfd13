from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs, states

project = projects.project


async def test_a_block_has_its_own_names_inputs_and_result(project):
    project.workflow(
        "inner",
        """
        inputs: {word: {required: true}}
        nodes: [{id: seed, bash: 'echo "inner $INPUTS.word"'}]
    """,
    )
    project.workflow(
        "block",
        """
        inputs: {text: {required: true}, size: {default: 3}}
        returns: deep
        nodes:
          - {id: seed, bash: 'echo "$INPUTS_TEXT/$INPUTS.size"'}
          - {id: deep, depends_on: [seed], include: inner, with: {word: $seed.output}}
          - {id: last, depends_on: [deep], bash: touch finished}
    """,
    )
    run = await project.run("""
        nodes:
          - {id: seed, bash: "echo 'a $(b)'"}
          - {id: one, depends_on: [seed], include: block, with: {text: $seed.output}}
          - {id: show, depends_on: [one], bash: test -e finished && echo $one.output}
    """)
    assert outputs(run) == {
        "seed": "a $(b)",
        "one__seed": "a $(b)/3",
        "one__deep__seed": "inner a $(b)/3",
        "one__last": "",
        "show": "inner a $(b)/3",
    }


async def test_a_block_that_is_not_entered_is_skipped_whole(project):
    project.workflow(
        "block",
        """
        nodes:
          - {id: work, bash: echo work}
          - {id: tidy, depends_on: [work], trigger_rule: all_done, bash: echo tidy}
    """,
    )
    run = await project.run("""
        nodes:
          - {id: good, bash: echo no}
          - {id: bad, bash: exit 1}
          - {id: unwanted, include: block, depends_on: [good], when: "$good.output == 'yes'"}
          - {id: blocked, include: block, depends_on: [bad]}
          - {id: rescue, include: block, depends_on: [bad], trigger_rule: all_done}
    """)
    assert set(outputs(run)) == {"good", "rescue__work", "rescue__tidy"}
    assert states(run)["unwanted__tidy"] == states(run)["blocked__tidy"] == "skipped"
