"""Corners of the format, with the results that Archon 0.9.0 gives."""

from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs, states

project = projects.project


async def test_references_names_and_fences(project):
    project.workflow("kid", "nodes: [{id: k, bash: 'echo $INPUTS_SPAN $INPUTS_WORD'}]")
    run = await project.run(r"""
        nodes:
          - {id: " a ", bash: echo hi, prompt: "", retry: {max_attempts: 1.0}}
          - id: "build:web/js"
            output_type: note
            bash: echo $INPUTS.x
          - id: fenced
            bash: printf 'use ``` so\n```json\n{"v":"a ``` b"}\n```'
          - {id: suffix, depends_on: [a, fenced], bash: echo $a.output_x $fenced.output.v}
          - {id: early, bash: echo $fenced.output.v}
          - {id: unasked, depends_on: [a], when: $a.output == 'hi' || $kid.v == 1, bash: echo y}
          - id: kid
            depends_on: [fenced]
            workflow: >
              kid
            with: {span: {from: here}, word: $a.output}
    """)
    assert states(run)["early"] == "failed"
    given = outputs(run)
    assert (given["build:web/js"], given["suffix"]) == (".x", "hi_x a ``` b")
    assert (given["unasked"], given["kid"]) == ("y", '{"from":"here"} hi')


async def test_a_block_has_its_own_inputs_and_may_compare_with_them(project):
    project.workflow("leaf", "nodes: [{id: n, bash: 'echo ${INPUTS_WANT-unset}'}]")
    project.workflow(
        "block",
        """
        inputs: {want: {}, least: {}, folder: {default: $DOCS_DIR.}}
        nodes:
          - {id: n, bash: echo 3}
          - {id: same, depends_on: [n], when: "$n.output == '$INPUTS.want'",
             bash: echo $INPUTS.folder}
          - {id: more, depends_on: [n], when: $n.output >= $INPUTS.least, bash: echo}
          - {id: in, include: leaf}
        """,
    )
    run = await project.run("nodes: [{id: b, include: block, with: {want: 3, least: 4}}]")
    assert outputs(run) == {"b__n": "3", "b__same": "docs/.", "b__in__n": "unset"}


async def test_only_until_bash_gets_a_groups_previous_output(project):
    run = await project.run("""
        nodes:
          - id: g
            loop_group:
              max_iterations: 2
              until_bash: test -n "$LOOP_PREV_OUTPUT"
              nodes: [{id: n, bash: 'echo "<$LOOP_PREV_OUTPUT>"'}]
    """)
    assert outputs(run)["g"] == "<>"
