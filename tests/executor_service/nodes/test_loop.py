from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs, tokens

project = projects.project


API = "provider: anthropic\nmodel: claude-sonnet-4-6\n"


async def test_a_signal_ends_the_loop_and_is_left_out_of_its_output(project):
    run = await project.run(f"""{API}
nodes:
  - id: fix
    loop:
      prompt: "[[model say='all green <promise>done</promise>']]"
      until: DONE
      until_bash: touch checked
      max_iterations: 5
    """)
    assert (outputs(run), len(run["calls"])) == ({"fix": "all green"}, 1)
    assert not (project.folder / "checked").exists()


async def test_a_field_ends_the_loop(project):
    run = await project.run(f"""{API}
nodes:
  - id: fix
    output_format: {{type: object, properties: {{ok: {{type: boolean}}}}, required: [ok]}}
    loop: {{prompt: '[[model json={{"ok": true}}]]', until_field: ok, max_iterations: 2}}
  - {{id: show, depends_on: [fix], bash: echo $fix.output.ok}}
    """)
    assert outputs(run) == {"fix": '{"ok":true}', "show": "true"}


async def test_used_up_iterations_fail_and_resuming_starts_a_fresh_round(project, model_server):
    run = await project.run(f"""{API}
nodes:
  - id: fix
    loop:
      prompt: "last=<$LOOP_PREV_OUTPUT> [[model tag=fix in=40 out=4 say=tried]]"
      until_bash: echo >> checks; test $(wc -l < checks) = 3
      max_iterations: 2
    """)
    assert run["status"] == "failed"
    assert "max_iterations (2)" in run["error"]
    run = await project.resume(run)
    assert outputs(run) == {"fix": "tried"}
    assert ["last=<tried>" in text for text in project.sent("fix")] == [False, True, False]
    assert tokens(run["usage"]) == model_server.billed() == (120, 12)


INTERACTIVE = f"""{API}
nodes:
  - id: talk
    loop:
      prompt: "input=<$LOOP_USER_INPUT> [[model tag=talk say=SAY]]"
      until: DONE
      max_iterations: 5
      interactive: true
      gate_message: Anything else?
"""


async def test_a_comment_at_the_gate_runs_one_more_iteration(project):
    run = await project.run(INTERACTIVE.replace("SAY", "thinking"))
    assert run["gate"]["message"] == "Anything else?"
    for comment in ("shorter", ""):
        run = await project.decide(run, "approve", comment)
        assert run["status"] == "paused"
    for text, given in zip(project.sent("talk"), ("", "shorter", "Approved"), strict=True):
        assert f"input=<{given}>" in text
    assert (await project.decide(run, "reject"))["status"] == "cancelled"


async def test_a_finished_loop_completes_on_a_bare_approval_with_no_further_call(project):
    run = await project.run(INTERACTIVE.replace("SAY", "DONE"))
    assert run["status"] == "paused"
    run = await project.decide(run, "approve")
    assert (outputs(run), len(project.sent("talk"))) == ({"talk": "DONE"}, 1)


async def test_signal_completes_skips_the_first_gate(project):
    run = await project.run(INTERACTIVE.replace("SAY", "DONE") + "      signal_completes: true")
    assert run["status"] == "completed"
