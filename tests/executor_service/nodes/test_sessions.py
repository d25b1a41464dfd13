"""Sessions, with the real Claude program: an earlier prompt is sent again only if shared."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import tokens

project = projects.project


def histories(project, tag):
    """For each request with this tag, the tags of the prompts in it."""
    return [re.findall(r"\[\[model tag=(\w+)", text) for text in project.sent(tag)]


async def test_who_continues_whose_session(project, model_server):
    run = await project.run("""
        model: claude-sonnet-4-6
        nodes:
          - {id: a, prompt: "[[model tag=a]]"}
          - {id: shell, depends_on: [a], bash: "true"}
          - {id: b, depends_on: [shell], prompt: "[[model tag=b]]"}
          - {id: left, depends_on: [b], prompt: "[[model tag=left]]", context: {resume: a}}
          - {id: right, depends_on: [b], bash: "true"}
          - {id: c, depends_on: [left, right], prompt: "[[model tag=c]]"}
    """)
    assert run["status"] == "completed"
    assert histories(project, "b") == [["a", "b"]]
    assert histories(project, "left") == [["a", "left"]]
    assert histories(project, "c") == [["c"]]
    assert tokens(run["usage"]) == model_server.billed() == (40, 20)


async def test_a_session_is_kept_over_a_pause(project, model_server):
    run = await project.run("""
        model: claude-sonnet-4-6
        nodes:
          - id: talk
            loop:
              prompt: "[[model tag=talk say=DONE]]"
              until: DONE
              max_iterations: 3
              interactive: true
              gate_message: More?
          - {id: gate, depends_on: [talk], approval: {message: Go on}}
          - {id: after, depends_on: [gate], prompt: "[[model tag=after]]"}
    """)
    run = await project.decide(await project.decide(run, "approve", "again"), "approve")
    assert histories(project, "talk") == [["talk"], ["talk", "talk"]]
    assert histories(project, "after") == [["talk", "talk", "after"]]
    assert tokens(run["usage"]) == model_server.billed() == (30, 15)


async def test_a_group_carries_its_session_to_the_next_iteration(project):
    await project.run("""
        nodes:
          - id: twice
            loop_group:
              max_iterations: 2
              until_bash: test -n "$LOOP_PREV.a.output"
              nodes: [{id: a, prompt: "[[model tag=a]]"}]
    """)
    assert histories(project, "a") == [["a"], ["a", "a"]]


@pytest.mark.parametrize(
    ("provider", "folder"), [("claude", ".claude/projects"), ("codex", ".codex/sessions")]
)
async def test_a_persistent_session_goes_on_until_its_files_are_gone(
    project, scrubbed_env, provider, folder
):
    workflow = f"""
        provider: {provider}
        nodes: [{{id: a, prompt: "[[model tag=a]]", persist_session: true}}]
    """
    for _ in range(2):
        await project.run(workflow)
    shutil.rmtree(Path(scrubbed_env["HOME"], folder))
    run = await project.run(workflow)
    assert histories(project, "a") == [["a"], ["a", "a"], ["a"]]
    assert (tokens(run["usage"]), run["usage"]["complete"]) == ((10, 5), True)


@pytest.mark.parametrize("context", ["shared", "{resume: a}"])
async def test_a_lost_conversation_fails_the_node_until_a_person_says_fresh(
    project, scrubbed_env, context
):
    project.write("home", scrubbed_env["HOME"])
    # With other options, `b` gets a new process, which does not remember the conversation.
    run = await project.run(f"""
        nodes:
          - {{id: a, prompt: "[[model tag=a]]", denied_tools: [WebFetch]}}
          - {{id: lose, depends_on: [a], bash: rm -r "$(cat home)/.claude/projects"}}
          - {{id: b, depends_on: [lose], prompt: "[[model tag=b]]", context: {context}}}
    """)
    assert "resume --fresh" in run["nodes"]["b"]["error"] and project.sent("b") == []

    run = await project._command(lambda client: client.resume(run["run_id"], fresh=True, wait=True))

    assert (run["status"], histories(project, "b")) == ("completed", [["b"]])


async def test_a_failed_iteration_goes_on_in_its_own_session(project, model_server):
    """Codex does not try a 400 again. Iteration 2 meets one after its first command."""
    run = await project.run("""
        provider: codex
        nodes:
          - id: talk
            loop:
              prompt: >-
                [[model tag=talk say='fail=400 fail_times=1 fail_at=2 tools=1' $LOOP_PREV_OUTPUT]]
              until_bash: test -e done
              max_iterations: 3
    """)
    assert run["status"] == "failed" and "iteration 2" in run["error"]
    project.write("done", "")

    run = await project.resume(run)

    assert run["nodes"]["talk"]["output"].startswith("step 1\n\nfail=400")
    assert histories(project, "talk")[-1] == ["talk", "talk"]
    assert "interrupted by this error" in project.sent("talk")[-1]
    assert "scripted failure 400" in project.sent("talk")[-1]
    assert (tokens(run["usage"]), run["usage"]["complete"]) == (model_server.billed(), True)
    assert tokens(run["completed_usage"]) == (30, 15)


async def test_a_prompt_that_a_hook_blocked_is_sent_anew(project):
    hook = {"type": "command", "command": "test -e allowed || exit 2"}
    project.write(
        ".claude/settings.json", json.dumps({"hooks": {"UserPromptSubmit": [{"hooks": [hook]}]}})
    )
    run = await project.run('nodes: [{id: a, prompt: "[[model tag=a]]"}]')
    assert run["status"] == "failed"
    project.write("allowed", "")

    run = await project.resume(run)

    assert run["status"] == "completed" and "You were interrupted" not in project.sent("a")[0]
