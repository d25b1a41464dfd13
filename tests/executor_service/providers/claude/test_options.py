"""Each option has its effect on the real Claude Code."""

import json
import os

import pytest

from executor_service.graph.outcomes import Completed, Failed
from executor_service.providers import Hook
from tests.support.calls import directive

TOUCH = directive(tools=1, run="touch made")


def tools_in(body):
    return {tool["name"] for tool in body.get("tools", ())}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_skill(workspace, name):
    text = f"---\nname: {name}\ndescription: about-{name}\n---\nbody-of-{name}"
    write(workspace / ".claude" / "skills" / name / "SKILL.md", text)


async def test_coding_tools_are_offered_and_questions_are_not(ask, sent):
    await ask("claude", directive())

    assert {"Agent", "Bash", "Edit", "Read", "Write"} <= tools_in(sent[0])
    assert "AskUserQuestion" not in tools_in(sent[0])


async def test_it_writes_to_the_artifacts_folder(ask, first_calls, tmp_path):
    artifacts = tmp_path / "artifacts"
    artifacts.mkdir()
    first_calls("Write", {"file_path": str(artifacts / "plan.md"), "content": "plan"})

    await ask("claude", directive(), writable_directories=(artifacts,))

    assert (artifacts / "plan.md").read_text() == "plan"


@pytest.mark.parametrize(
    ("limits", "offered"),
    [
        ({"allowed_tools": ()}, set()),
        ({"allowed_tools": ("Read", "Grep")}, {"Read", "Grep"}),
        ({"allowed_tools": ("Read", "Bash"), "denied_tools": ("Bash",)}, {"Read"}),
    ],
)
async def test_tool_limits(limits, offered, ask, sent, first_calls, workspace):
    first_calls("Bash", {"command": "touch made"})

    await ask("claude", directive(), **limits)

    assert tools_in(sent[0]) == offered
    assert not (workspace / "made").exists()


@pytest.mark.parametrize(("rule", "runs"), [("Bash(touch:*)", True), ("Bash(git:*)", False)])
async def test_tool_rule_permits_only_that_use(rule, runs, ask, workspace):
    await ask("claude", TOUCH, allowed_tools=(rule,))

    assert (workspace / "made").exists() == runs


async def test_denied_tool_is_denied_to_subagents(ask, workspace, model_server):
    prompt = directive(subagent=1, sub_tools=1, sub_run="touch made")
    await ask("claude", prompt, denied_tools=("Bash",))

    assert model_server.requests(".sub") and not (workspace / "made").exists()


@pytest.mark.parametrize(("matcher", "runs"), [("Bash|Write", False), ("Edit", True)])
async def test_hook_blocks_the_tools_it_matches(matcher, runs, ask, workspace):
    denial = {"hookEventName": "PreToolUse", "permissionDecision": "deny"}
    hook = Hook({"hookSpecificOutput": denial}, matcher)

    await ask("claude", TOUCH, hooks={"PreToolUse": (hook,)})

    assert (workspace / "made").exists() == runs


async def test_project_instructions_and_settings_are_honoured(ask, sent, workspace):
    write(workspace / "CLAUDE.md", "Prefer tabs.")
    settings = {"permissions": {"deny": ["Bash(touch:*)"]}}
    write(workspace / ".claude" / "settings.json", json.dumps(settings))

    await ask("claude", TOUCH)
    assert "Prefer tabs." in json.dumps(sent[0]) and not (workspace / "made").exists()

    await ask("claude", TOUCH, setting_sources=())
    assert "Prefer tabs." not in json.dumps(sent[-1]) and (workspace / "made").exists()


async def test_commands_and_file_mentions_in_a_prompt_are_only_text(ask, sent, workspace):
    write(workspace / "notes.txt", "private words")
    write(workspace / ".claude" / "commands" / "deploy.md", "Deploy.\n\nexpanded command")

    await ask("claude", "/deploy @notes.txt")

    assert "/deploy @notes.txt" in json.dumps(sent)
    assert "private words" not in json.dumps(sent) and "expanded command" not in json.dumps(sent)


async def test_project_command_named_usage_costs_a_continued_session_nothing(ask, sent, workspace):
    write(workspace / ".claude" / "commands" / "usage.md", "Explain the usage.")
    first = await ask("claude", directive())

    second = await ask("claude", directive(), session_id=first.session_id)

    assert len(sent) == 2 and second.tokens == (100, 20) and second.exact


@pytest.mark.parametrize("allowed_tools", [None, ()])
async def test_mcp_server(allowed_tools, ask, oracle, first_calls):
    first_calls("mcp__oracle__tell", {})
    options = {"mcp": oracle, "allowed_tools": allowed_tools}

    attempt = await ask("claude", directive(), env={"SECRET_WORD": "swordfish"}, **options)

    assert "swordfish" in attempt.transcript


@pytest.mark.parametrize("allowed_tools", [None, ("Read",)])
async def test_only_the_named_skills_are_there(allowed_tools, ask, sent, first_calls, workspace):
    write_skill(workspace, "wanted")
    write_skill(workspace, "other")
    first_calls("Skill", {"skill": "wanted"})

    await ask("claude", directive(), skills=("wanted",), allowed_tools=allowed_tools)

    assert "body-of-wanted" in json.dumps(sent) and "about-other" not in json.dumps(sent)


async def test_own_agent_runs_on_its_own_model(ask, sent, first_calls, model_server):
    task = directive(tag="sub", out=900, **{"in": 7000})
    call = {"description": "d", "subagent_type": "critic", "run_in_background": False}
    first_calls("Agent", call | {"prompt": task})
    critic = {"description": "d", "prompt": "Be harsh.", "model": "haiku", "tools": ["Read"]}

    attempt = await ask("claude", directive(), agents={"critic": critic})

    assert "Be harsh." in json.dumps(sent[1]["system"]) and tools_in(sent[1]) == {"Read"}
    on_haiku = [usage for usage in attempt.responses.values() if "haiku" in usage.model]
    assert sum(usage.output_tokens for usage in on_haiku) == 900
    assert attempt.exact and attempt.tokens == model_server.billed()


async def test_background_subagent_is_waited_for(ask, model_server):
    attempt = await ask("claude", directive(subagent=2, sub_delay_ms=300, sub_out=900))

    assert model_server.billed(".sub") == (10, 900)
    assert attempt.exact and attempt.tokens == model_server.billed()


async def test_thinking_and_betas(ask, sent):
    options = {"thinking": "enabled", "thinking_budget_tokens": 2048}
    beta = "context-1m-2025-08-07"
    await ask("claude", directive(), model="claude-sonnet-4-5", betas=(beta,), **options)
    await ask("claude", directive(), thinking="disabled")

    assert sent[0]["thinking"]["budget_tokens"] == 2048
    assert beta in sent[0]["headers"]["anthropic-beta"]
    assert sent[1].get("thinking", {"type": "disabled"})["type"] == "disabled"


async def test_each_call_in_a_session_has_its_own_system_prompt(ask, sent):
    session_id = ""
    for words in ("", "Be a poet.", ""):
        attempt = await ask("claude", directive(), session_id=session_id, system_prompt=words)
        session_id = attempt.session_id

    assert ["Be a poet." in json.dumps(body["system"]) for body in sent] == [False, True, False]


async def test_fallback_model_is_counted_under_its_own_name(ask):
    prompt = directive(fail=529, fail_times=3)
    attempt = await ask("claude", prompt, fallback_model="claude-haiku-4-5")

    assert isinstance(attempt.outcome, Completed) and attempt.exact
    assert [usage.model for usage in attempt.responses.values()] == ["claude-haiku-4-5"]


async def test_sandbox_that_cannot_start_fails_the_call(ask, workspace, monkeypatch):
    # Without bubblewrap and socat on it.
    monkeypatch.setenv("PATH", os.devnull)

    attempt = await ask("claude", TOUCH, sandbox={"enabled": True})

    assert isinstance(attempt.outcome, Failed) and "sandbox" in attempt.outcome.error.lower()
    assert not attempt.sent and not (workspace / "made").exists()


async def test_search_can_be_turned_off(ask, sent):
    for mode in ("live", "disabled"):
        await ask("claude", directive(), web_search_mode=mode, allowed_tools=("WebSearch",))

    assert ["WebSearch" in tools_in(body) for body in sent] == [True, False]


async def test_an_unknown_skill_fails_before_anything_is_sent(ask):
    attempt = await ask("claude", directive(), skills=("no-such-skill",))

    assert "has no skill no-such-skill" in attempt.outcome.error and not attempt.sent
