"""How a call to the real Codex fails."""

import json
import os
import time
from pathlib import Path

import codex_cli_bin
import pytest

from executor_service.graph.failures import FailureKind
from executor_service.providers.codex.connection import CodexProcess
from tests.support.calls import directive
from tests.support.waiting import free_port
from tests.tools import model_server as stand_in


@pytest.fixture
def config(scrubbed_env):
    """Codex's config, with one retry."""
    path = Path(scrubbed_env["HOME"], ".codex", "config.toml")
    retries = "stream_max_retries = 1\nrequest_max_retries = 0\nwire_api"
    path.write_text(path.read_text().replace("wire_api", retries))
    return path


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ({"error": "flex_unavailable"}, FailureKind.OVERLOADED),
        ({"error": "insufficient_quota"}, FailureKind.CREDIT),
        ({"fail": 429}, FailureKind.RATE_LIMITED),
        ({"fail": 503}, FailureKind.OVERLOADED),
        ({"stop": "content_filter"}, FailureKind.BAD_REPLY),
    ],
)
async def test_failure_has_a_kind(script, kind, ask, config, model_server):
    attempt = await ask("codex", directive(**script))

    assert attempt.outcome.kind is kind, attempt.outcome
    assert not attempt.exact or attempt.tokens == model_server.billed()


async def test_used_up_subscription_says_when_it_resets(ask):
    began = time.time()

    attempt = await ask("codex", directive(limit_s=3600))

    assert attempt.outcome.kind is FailureKind.QUOTA
    assert began + 3600 <= attempt.outcome.retry_at <= time.time() + 3601


async def test_unreachable_server_is_announced_and_given_up_on(ask, config, model_server):
    nobody = f"http://127.0.0.1:{free_port()}"
    config.write_text(config.read_text().replace(model_server.url, nobody))

    attempt = await ask("codex", directive())

    assert attempt.outcome.kind is FailureKind.NETWORK
    assert any(text.startswith("trying again: Connection failed") for text in attempt.activities)


async def test_request_that_is_accepted_and_never_answered_makes_a_lower_bound(
    ask, model_server, monkeypatch
):
    deliver = stand_in.Handler.deliver

    def hang_up_once(handler, *_response):
        handler.close_connection = True
        monkeypatch.setattr(stand_in.Handler, "deliver", deliver)

    monkeypatch.setattr(stand_in.Handler, "deliver", hang_up_once)

    attempt = await ask("codex", directive())

    assert attempt.outcome.output == "ok" and len(model_server.requests()) == 2
    assert not attempt.exact


async def test_refusal_after_a_tool_call_is_not_an_answer(ask, monkeypatch):
    name, render = stand_in.APIS["/v1/responses"]

    def render_refusal(body, reply, legs):
        whole, frames = render(body, reply, legs)
        if not reply.tool:
            whole["output"][0]["content"] = [{"type": "refusal", "refusal": "No."}]
        return whole, frames

    monkeypatch.setitem(stand_in.APIS, "/v1/responses", (name, render_refusal))

    attempt = await ask("codex", directive(tools=1))

    assert attempt.outcome.kind is FailureKind.BAD_REPLY


async def test_prompt_that_a_hook_blocks_fails_with_its_reason(ask, config, model_server):
    hook = {"type": "command", "command": "echo not on $((2 + 3))th days >&2; exit 2"}
    hooks = {"hooks": {"UserPromptSubmit": [{"hooks": [hook]}]}}
    config.with_name("hooks.json").write_text(json.dumps(hooks))
    codex = CodexProcess({}, config.parent, None)
    try:
        await codex.open(config.parent, os.environ)
        (found,) = (await codex.send("hooks/list", cwds=[str(config.parent)]))["data"][0]["hooks"]
    finally:
        await codex.close()
    trust = f'[hooks.state."{found["key"]}"]\ntrusted_hash = "{found["currentHash"]}"\n'
    config.write_text(config.read_text() + trust)

    attempt = await ask("codex", directive())

    assert attempt.outcome.error == "codex: a hook stopped the call: not on 5th days"
    assert attempt.exact and not attempt.responses and not model_server.requests()


async def test_sandbox_that_cannot_start_fails_before_sending(ask, config, workspace, tmp_path):
    # What bubblewrap does under a container's default seccomp profile.
    bwrap = tmp_path / "bwrap"
    complaint = "bwrap: No permissions to create a new namespace"
    real = Path(codex_cli_bin.__file__).with_name("codex-resources") / "bwrap"
    questions = f'case "$1" in --help|--version) exec "{real}" "$@";; esac'
    bwrap.write_text(f"#!/bin/sh\n{questions}\necho {complaint} >&2\nexit 1\n")
    bwrap.chmod(0o755)
    prompt, env = directive(tools=1, run="touch made"), {"PATH": f"{tmp_path}:/usr/bin:/bin"}

    attempt = await ask("codex", prompt, env=env)

    assert complaint in attempt.outcome.error and not attempt.sent

    shipped = Path(__file__).parents[4] / "deploy" / "codex.toml"
    config.write_text(shipped.read_text() + config.read_text())
    await ask("codex", prompt, env=env)

    assert (workspace / "made").exists()
