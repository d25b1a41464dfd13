"""A call to the real Claude Code completes only if its work was done."""

import json
import time

import pytest

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Completed
from executor_service.providers import Hook
from tests.support.calls import directive
from tests.support.waiting import free_port

HALT = {"continue": False, "stopReason": "not on Fridays"}
DEFER = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "defer"}}


async def test_prompt_that_the_projects_hook_blocks_fails_with_its_reason(
    ask, workspace, model_server
):
    hook = {"type": "command", "command": "echo not on $((2 + 3))th days >&2; exit 2"}
    (workspace / ".claude").mkdir()
    settings = {"hooks": {"UserPromptSubmit": [{"hooks": [hook]}]}}
    (workspace / ".claude" / "settings.json").write_text(json.dumps(settings))

    attempt = await ask("claude", directive())

    assert attempt.outcome.error == "claude: a hook stopped the call: not on 5th days"
    assert attempt.exact and not attempt.responses and not model_server.requests()


@pytest.mark.parametrize(
    ("event", "response", "words"),
    [
        ("UserPromptSubmit", HALT, "not on Fridays"),
        ("PostToolUse", HALT, "a hook stopped the call"),
        ("PreToolUse", DEFER, "a hook deferred"),
        ("Stop", {"decision": "block", "reason": "tests fail"}, "a Stop hook went on rejecting"),
    ],
)
async def test_work_that_a_hook_ends_or_rejects_fails(event, response, words, ask, model_server):
    attempt = await ask("claude", directive(tools=1), hooks={event: (Hook(response),)})

    assert words in attempt.outcome.error and attempt.outcome.kind is FailureKind.REJECTED
    assert attempt.exact and attempt.tokens == model_server.billed()


async def test_no_model_is_asked_for_the_sessions_title(ask, model_server, monkeypatch):
    """Such a request can outlast the call, and would be missing from its exact total."""
    # Users do not set this, and it would prevent the request too.
    monkeypatch.delenv("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC")
    # The stand-in refuses to be a proxy, so whatever else it now sends stays on this machine.
    monkeypatch.setenv("HTTPS_PROXY", model_server.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    attempt = await ask("claude", f"Fix the login page. {directive(tools=1)}")

    assert [request["step"] for request in model_server.requests()] == [1, 2]
    assert attempt.exact and attempt.tokens == model_server.billed()


async def test_stop_hook_that_only_ends_the_call_keeps_the_answer(ask):
    attempt = await ask("claude", directive(), hooks={"Stop": (Hook(HALT),)})

    assert attempt.outcome.output == "ok"


async def test_running_out_of_turns_fails(ask):
    attempt = await ask("claude", directive(tools=3), env={"CLAUDE_CODE_MAX_TURNS": "1"})

    assert "maximum number of turns" in attempt.outcome.error


@pytest.mark.parametrize(
    ("reason", "kind"),
    [
        ("pause_turn", FailureKind.BAD_REPLY),
        ("refusal", FailureKind.BAD_REPLY),
        ("server_timeout", FailureKind.SERVER_ERROR),
    ],
)
async def test_half_an_answer_fails_and_counts(reason, kind, ask, model_server):
    attempt = await ask("claude", directive(stop=reason))

    assert attempt.outcome.kind is kind
    assert attempt.exact and attempt.tokens == model_server.billed()


@pytest.mark.parametrize(("reason", "output"), [("refusal", "half"), ("max_tokens", "halfhalf")])
async def test_refused_text_is_dropped_and_continued_text_is_joined(reason, output, ask):
    attempt = await ask("claude", directive(stop=reason, stop_times=1, say="half"))

    assert attempt.outcome == Completed(output, session_id=attempt.session_id)


async def test_used_up_subscription_says_when_it_resets(ask):
    login = {"ANTHROPIC_API_KEY": "", "CLAUDE_CODE_OAUTH_TOKEN": "dummy"}
    began = time.time()

    attempt = await ask("claude", directive(limit_s=3600), env=login)

    assert attempt.outcome.kind is FailureKind.QUOTA
    assert began + 3600 <= attempt.outcome.retry_at <= time.time() + 3601


async def test_retries_are_announced_and_their_failure_has_a_kind(ask):
    once = {"CLAUDE_CODE_MAX_RETRIES": "1"}
    limited = await ask("claude", directive(fail=429), env=once)
    nobody = {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    unreachable = await ask("claude", directive(), env=once | nobody)

    assert limited.outcome.kind is FailureKind.RATE_LIMITED
    assert any(text.endswith("(1 of 1): HTTP 429") for text in limited.activities)
    assert unreachable.outcome.kind is FailureKind.NETWORK
    assert any(text.startswith("trying again in") for text in unreachable.activities)
