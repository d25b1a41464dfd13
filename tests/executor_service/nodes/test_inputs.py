from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs

project = projects.project

WITH_DEFAULT = """
    inputs: {my-word: {default: %s}, other: {default: same}}
    nodes:
      - {id: by-variable, bash: echo $INPUTS_MY_WORD}
      - {id: by-block, include: block, with: {word: $INPUTS.my-word}}
      - {id: apart, bash: echo $INPUTS_OTHER >> ran}
      - {id: last, bash: test -e fixed}
"""


async def test_reloading_a_changed_default_runs_again_only_what_names_it(project):
    project.workflow("block", "nodes: [{id: a, bash: echo $INPUTS.word}]")
    run = await project.run(WITH_DEFAULT % "old")
    project.workflow("main", WITH_DEFAULT % "new")
    project.write("fixed", "")
    done = outputs(await project.resume(run, reload=True))
    assert done["by-variable"] == done["by-block__a"] == "new"
    assert project.lines("ran") == ["same"]
