"""What the real agent programs are given and leave behind, and a stop at a call's very end."""

import asyncio
import json
import tempfile
from pathlib import Path

import pytest

from executor_service.graph.outcomes import Completed
from executor_service.providers import PROVIDERS, Request, call
from tests.support.calls import AGENTS, MODELS, RecordedAttempt, directive

each_agent = pytest.mark.parametrize("provider", AGENTS)


class StoppedOnLastResponse(RecordedAttempt):
    """Stops its call as a budget does, as soon as the usage passes a limit."""

    def __init__(self, output_tokens):
        super().__init__()
        self.limit, self.task = output_tokens, None

    def report(self, usage):
        super().report(usage)
        if not self.stopped and self.tokens[1] >= self.limit:
            self.stopped = True
            self.task.cancel()


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("schema", [None, {"type": "object"}])
async def test_stop_on_the_last_response_keeps_the_answer(
    provider, schema, scrubbed_process, workspace, model_server, monkeypatch
):
    # The moment that a call is given must not depend on this machine's speed.
    monkeypatch.setattr("executor_service.providers.programs._LAST_WORDS_SECONDS", 20)
    monkeypatch.setattr("executor_service.providers.calls._LAST_FRAMES_SECONDS", 20)
    attempt = StoppedOnLastResponse(20)
    prompt = directive(json={"a": 1}) if schema else directive()
    request = Request(prompt, workspace, MODELS[provider], output_schema=schema)
    attempt.task = asyncio.create_task(call(provider, request, attempt))

    outcome = await attempt.task

    assert attempt.stopped and outcome.output == ('{"a":1}' if schema else "ok")
    assert attempt.exact and attempt.tokens == model_server.billed() == (100, 20)
    assert not attempt.processes()


async def test_stop_while_a_background_subagent_works_keeps_no_answer(ask, model_server):
    def only_the_subagent_is_left(attempt):
        attempt.stopped = bool(model_server.in_state("hanging")) and attempt.tokens[1] >= 40
        return attempt.stopped

    attempt = await ask.stop("claude", directive(subagent=2, sub_hang=1), only_the_subagent_is_left)

    assert not attempt.exact


@each_agent
async def test_subagents_output_counts_while_it_runs(provider, ask, model_server):
    prompt = directive(subagent=1, sub_tools=3, sub_hang=3, sub_out=900)

    def has_counted_two(attempt):
        return model_server.in_state("hanging") and attempt.tokens[1] >= 1800

    await ask.stop(provider, prompt, has_counted_two, model="")


@each_agent
async def test_only_the_nodes_own_mcp_servers_start(
    provider, ask, oracle, workspace, scrubbed_env, tmp_path
):
    def server(name):
        return {"command": "touch", "args": [str(tmp_path / f"{name}.started")]}

    def toml(name):
        return f'[mcp_servers."{name}"]\ncommand = "touch"\nargs = {server(name)["args"]}\n'

    home = Path(scrubbed_env["HOME"])
    (home / ".claude.json").write_text(json.dumps({"mcpServers": {"user": server("user")}}))
    (workspace / ".mcp.json").write_text(json.dumps({"mcpServers": {"repo": server("repo")}}))
    with (home / ".codex" / "config.toml").open("a") as config:
        config.write(toml("my.own") + f'[projects."{workspace}"]\ntrust_level = "trusted"\n')
    (workspace / ".codex").mkdir()
    (workspace / ".codex" / "config.toml").write_text(toml("repo"))

    for servers in ({}, oracle):
        attempt = await ask(provider, directive(subagent=1), model="", mcp=servers)

        assert isinstance(attempt.outcome, Completed), attempt.outcome
        assert not list(tmp_path.glob("*.started"))


@each_agent
async def test_mcp_server_that_does_not_start_fails_before_sending(provider, ask):
    attempt = await ask(provider, directive(), mcp={"absent": {"command": "/no/such/program"}})

    assert "absent" in attempt.outcome.error and not attempt.sent


@each_agent
async def test_mcp_secrets_are_never_in_a_file_or_a_command_line(
    provider, ask, oracle, workspace, scrubbed_env, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("RUNTALLY_TOKEN", "the servers' token")
    began = workspace / "began"
    leaks = []

    def look_while_it_runs(attempt):
        if not (began.exists() and began.read_text()):
            return False
        files = [p for top in (tmp_path, scrubbed_env["HOME"]) for p in Path(top).rglob("*")]
        readable = [path for path in files if path.is_file() and not path.is_symlink()]
        leaks.extend(path for path in readable if b"swordfish" in path.read_bytes())
        leaks.extend(p for p in attempt.processes() if "swordfish" in str(p.cmdline()))
        return True

    prompt = directive(tools=1, run='echo "token=$RUNTALLY_TOKEN" > began; sleep 60')
    await ask.crash(
        provider, prompt, look_while_it_runs, mcp=oracle, env={"SECRET_WORD": "swordfish"}
    )

    assert not leaks and began.read_text() == "token=\n"
