from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs, states
from tests.support.programs import require_program

project = projects.project


async def test_stdout_must_fit_output_format_and_a_miss_is_not_tried_again(project):
    run = await project.run("""
        nodes:
          - id: good
            bash: |
              echo '{ "n": 1.0 }'
            output_format: &shape
              {type: object, properties: {n: {type: number}, note: {}}, required: [n]}
          - {id: read, depends_on: [good], bash: 'echo "$good.output.n<$good.output.note>"'}
          - id: wrong
            bash: |
              echo >> tries; echo '{"n": "rate limit"}'
            output_format: *shape
            retry: {max_attempts: 1, on_error: all}
          - {id: prose, script: 'print("done: {}")', runtime: uv, output_format: *shape}
    """)
    assert outputs(run) == {"good": '{"n":1}', "read": "1<>"}
    assert "$.n: 'rate limit' is not of type 'number'" in run["nodes"]["wrong"]["error"]
    assert "not one JSON value; it begins 'done: {}'" in run["nodes"]["prose"]["error"]
    assert len(project.lines("tries")) == 1


async def test_on_timeout_skip_counts_as_a_skip_also_after_a_gate(project):
    run = await project.run("""
        nodes:
          - {id: slow, bash: echo >> tries; sleep 60, timeout: 500, on_timeout: skip}
          - {id: silent, bash: sleep 60, idle_timeout: 100, on_timeout: skip}
          - {id: after, depends_on: [slow], bash: echo no}
          - {id: gate, depends_on: [slow, silent], trigger_rule: all_done, approval: {message: ok}}
          - {id: last, depends_on: [gate], bash: 'echo "<$slow.output>"'}
    """)
    tries = (project.folder / "tries").exists() and project.lines("tries")
    run = await project.decide(run, "approve")
    assert (run["status"], states(run)["after"]) == ("completed", "skipped")
    assert outputs(run)["last"] == "<>"
    assert ((project.folder / "tries").exists() and project.lines("tries")) == tries


async def test_nested_fields_reach_every_kind_of_text(project):
    require_program("bun")
    run = await project.run("""
        nodes:
          - id: a
            bash: |
              echo '{"plan": {"name": "pear", "items": [1, 2], "size": {"n": 3}}}'
          - id: shell
            depends_on: [a]
            when: $a.output.plan.size.n > 2
            bash: echo "$a.output.plan.name.txt" $(( $a.output.plan.size.n + 1 ))
          - id: python
            depends_on: [a]
            runtime: uv
            with: {size: $a.output.plan.size}
            script: |
              import os
              print($a.output.plan.name.upper(), len($a.output.plan.items()), end=" ")
              print("$a.output.plan.name.txt", $a.output.plan.size.n * 2, os.environ["INPUTS_SIZE"])
          - id: bun
            depends_on: [a]
            runtime: bun
            script: console.log($a.output.plan.items.length, `$a.output.plan.size.n`)
          - {id: typo, depends_on: [a], bash: echo $a.output.plan.nmae}
          - {id: past, depends_on: [a], when: "$a.output.plan.name.x == 'y'", bash: echo}
    """)
    del (got := outputs(run))["a"]
    assert got == {"shell": "pear.txt 4", "python": 'PEAR 3 pear.txt 6 {"n":3}', "bun": "2 3"}
    assert "gave no field 'nmae'" in run["nodes"]["typo"]["error"]
    assert "no object holds 'x'" in run["nodes"]["past"]["error"]


async def test_work_units_are_counted_across_pauses_and_a_reload_can_raise_them(project):
    text = """
        budget: {max_work_units: LIMIT}
        nodes:
          - {id: a, bash: echo a >> log}
          - {id: gate, depends_on: [a], approval: {message: ok}}
          - id: group
            depends_on: [gate]
            loop_group:
              until: DONE
              max_iterations: 9
              nodes:
                - {id: b, bash: 'echo b >> log; test $(wc -l < log) -lt 5 || echo DONE'}
    """
    run = await project.decide(await project.run(text.replace("LIMIT", "3")), "approve")
    assert "budget of 3 work units" in run["error"]
    assert (await project.resume(run))["status"] == "failed"
    assert project.lines("log") == ["a", "b", "b"]
    project.workflow("main", text.replace("LIMIT", "5"))
    assert (await project.resume(run, reload=True))["status"] == "completed"
    assert len(project.lines("log")) == 5
