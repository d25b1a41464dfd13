"""Stopping the real agent programs between responses, and going on in their sessions."""

import asyncio
import json
import shutil

import pytest

from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Continuation
from executor_service.providers import programs
from executor_service.providers.earlier_work import WOUND_DOWN, message_to_go_on
from executor_service.providers.left_behind import read_left_behind
from executor_service.providers.shared_sessions import SharedSession
from executor_service.providers.stored_sessions import remove_sessions
from tests.support.calls import AGENTS, directive
from tests.support.models import scrubbed_environment

pytestmark = pytest.mark.parametrize("provider", AGENTS)

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def go_on(ask, provider, earlier, **fields):
    message = message_to_go_on(Continuation(earlier.session_id, "a stop"))
    fields = {"goes_on": True, "takes_earlier_answer": True, **fields}
    return ask(provider, message, session_id=earlier.session_id, **fields)


async def test_a_stop_in_a_command_is_exact(provider, ask, workspace, model_server, monkeypatch):
    # A program that is too slow to give its last words leaves a lower bound.
    monkeypatch.setattr(programs, "_LAST_WORDS_SECONDS", 30)
    prompt = directive(tools=1, run="touch began; sleep 60", json={"n": 1})
    began = (workspace / "began").exists
    first = await ask.stop(provider, prompt, lambda _: began(), output_schema=SCHEMA)
    assert first.between_responses and first.exact and first.tokens == model_server.billed()

    second = await go_on(ask, provider, first, output_schema=SCHEMA)
    assert (second.outcome.output, second.tokens, second.exact) == ('{"n":1}', (100, 20), True)

    again = await go_on(ask, provider, first, output_schema=SCHEMA)
    assert (again.outcome.output, again.sent) == ('{"n":1}', False)


async def test_it_winds_down_and_goes_on_from_other_homes(
    provider, ask, workspace, model_server, tmp_path, sent
):
    def on(executor):
        home = scrubbed_environment(tmp_path / executor, model_server.url)["HOME"]
        return {"env": {"HOME": home}, "shared_sessions_dir": tmp_path / "sessions"}

    base = await ask(provider, directive(say="the plan"), **on("a"))
    prompt = directive(tag="job", tools=3, run="sleep 0.5; echo x >> edits; echo made-it")
    fork = {"session_id": base.session_id, "fork_session": True}
    first = await ask.wind_down(provider, prompt, lambda it: it.responses, **fork, **on("b"))
    assert first.outcome is WOUND_DOWN and first.between_responses and first.exact
    assert first.tokens == model_server.billed("job") != (400, 80)

    shutil.rmtree(tmp_path / "sessions" / base.session_id)
    second = await go_on(ask, provider, first, **on("c"))
    assert second.outcome.output == "step 1\n\nstep 2\n\nstep 3\n\nok" and second.exact
    assert model_server.billed("job") == (400, 80)
    assert (workspace / "edits").read_text() == "x\n" * 3
    assert "the plan" in json.dumps(sent[-1]) and json.dumps(sent[-1]).count("made-it") == 7

    # The home that has an older copy.
    await ask(provider, directive(), session_id=first.session_id, fork_session=True, **on("b"))
    assert json.dumps(sent[-1]).count("made-it") == 7


async def test_removing_a_shared_session_reaches_each_home(provider, ask, model_server, tmp_path):
    home = scrubbed_environment(tmp_path / "other", model_server.url)["HOME"]
    shared = tmp_path / "sessions"
    attempt = await ask(provider, directive(), env={"HOME": home}, shared_sessions_dir=shared)
    assert len(list(tmp_path.rglob(f"*{attempt.session_id}.jsonl"))) == 2

    await asyncio.to_thread(remove_sessions, [attempt.session_id], shared_dir=shared)

    assert not list(tmp_path.rglob(f"*{attempt.session_id}.jsonl"))
    assert not SharedSession(shared, attempt.session_id).folder.exists()


async def test_a_crash_leaves_each_response_under_its_own_id(provider, ask, model_server, tmp_path):
    base = await ask(provider, directive(tools=1, subagent=1), model="")

    def hangs(attempt):
        if is_hanging := model_server.in_state("hanging") and attempt.tokens[0] >= 7200:
            shutil.copytree(attempt.scratch_dir, tmp_path / "left")
        return is_hanging

    script = {"subagent": 1, "sub_in": 7000, "sub_out": 900, "tools": 1}
    prompt = directive(**script, hang={"claude": 3, "codex": 4}[provider])
    fork = {"session_id": base.session_id, "fork_session": True}
    attempt = await ask.stop(provider, prompt, hangs, model="", **fork)

    found = {usage.response_id: usage for usage in read_left_behind(tmp_path / "left")[1]}
    finished = {name: usage for name, usage in attempt.responses.items() if not usage.partial}
    for usage in (*found.values(), *finished.values()):
        usage.ClearField("time")
        # Claude Code's transcript fills in the defaults.
        usage.service_tier, usage.speed = (
            usage.service_tier or "standard",
            usage.speed or "standard",
        )
    assert found == finished and not attempt.between_responses
    assert all(usage.aliases or usage.session_id for usage in found.values())
    assert 7000 in [usage.input_tokens for usage in found.values()]


async def test_a_fork_in_another_folder_leaves_its_base_alone(provider, ask, tmp_path, sent):
    base = await ask(provider, directive(say="the plan"))
    (path,) = ask.session_files(base)
    before, copy = path.read_bytes(), tmp_path / "copy"
    copy.mkdir()

    fork = {"session_id": base.session_id, "fork_session": True, "directory": copy}
    attempt = await ask(provider, directive(tools=1, run="touch here"), **fork)

    assert attempt.tokens == (200, 40) and (copy / "here").exists()
    assert "the plan" in json.dumps(sent[-1]) and path.read_bytes() == before


async def test_a_fork_without_the_prompt_is_not_continued(provider, ask, scrubbed_env):
    """As when the program is killed before it has written that. The base has the same prompt."""
    base = await ask(provider, directive())
    fork = await ask(provider, directive(), session_id=base.session_id, fork_session=True)
    (path,) = ask.session_files(fork)
    lines = path.read_text().splitlines(keepends=True)
    prompts = [n for n, line in enumerate(lines) if '"role":"user"' in line and "[[model" in line]
    own = prompts[1 if provider == "claude" else 0]
    path.write_text("".join(lines[:own]))

    attempt = await go_on(ask, provider, fork)

    assert (attempt.outcome.kind, attempt.sent) == (FailureKind.SESSION_LOST, False)
