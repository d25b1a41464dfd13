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


async def test_the_next_iteration_reads_what_the_check_printed_even_after_a_resume(project):
    run = await project.run(f"""{API}
nodes:
  - id: fix
    loop:
      prompt: "saw=<$LOOP_CHECK_OUTPUT> [[model tag=fix]]"
      until_bash: |
        test -e mended && exit
        test -e once && sleep 60
        touch once; echo one failed; printf 'in\\0 stderr' >&2; exit 1
      until_bash_timeout: 2000
      interactive: true
      gate_message: "Now: $LOOP_CHECK_OUTPUT"
      max_iterations: 3
    """)
    assert run["gate"]["message"] == "Now: one failed\nin stderr"
    run = await project.decide(run, "approve")
    assert "until_bash, in iteration 2: timed out after 2000 ms" in run["error"]
    project.write("mended", "")
    assert (await project.resume(run))["status"] == "completed"
    first, second = project.sent("fix")
    assert "saw=<>" in first
    assert "saw=<one failed\\nin stderr>" in second


async def test_retry_tries_an_iteration_again_without_using_one_up(project):
    run = await project.run(f"""{API}
nodes:
  - id: fix
    retry: {{max_attempts: 3, delay_ms: 0}}
    loop:
      prompt: "[[model tag=fix fail=500 fail_times=3 say=DONE]]"
      until: DONE
      max_iterations: 1
    """)
    assert (run["status"], len(project.sent("fix"))) == ("completed", 4)
