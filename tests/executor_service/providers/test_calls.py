"""Every provider, with its real program or library, against the model server's own bill."""

import asyncio
import json
import math
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Completed, Failed
from executor_service.providers import PROVIDERS, check_available, find_login
from service_kit.errors import FailedPrecondition, InvalidArgument
from tests.support.calls import AGENTS, MODELS, PLAIN_APIS, directive
from tests.support.waiting import eventually, free_port
from tests.tools.model_server import Frame, Handler

each_provider = pytest.mark.parametrize("provider", PROVIDERS)
each_agent = pytest.mark.parametrize("provider", AGENTS)
each_plain_api = pytest.mark.parametrize("provider", PLAIN_APIS)

VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "note": {"type": "string"}},
    "required": ["ok"],
}
# Codex offers subagents only on some models, its default among them.
WITH_SUBAGENTS = {"claude": MODELS["claude"], "codex": ""}
SUBAGENT = {"sub_in": 7000, "sub_out": 900}


def assert_exact(attempt, model_server, tag=None):
    assert attempt.exact, attempt.transcript
    assert attempt.tokens == model_server.billed(tag) == model_server.reported(tag)


def assert_lower_bound(attempt, model_server, tokens, tag=None):
    assert not attempt.exact
    assert attempt.tokens == model_server.reported(tag) == tokens


def hanging(model_server, input_tokens):
    return lambda attempt: model_server.in_state("hanging") and attempt.tokens[0] == input_tokens


@each_provider
async def test_plain_call(provider, ask, model_server):
    began = time.time()
    attempt = await ask(provider, directive(say="Déjà vu"))

    assert attempt.outcome == Completed("Déjà vu", session_id=attempt.session_id)
    assert bool(attempt.session_id) == PROVIDERS[provider].has_sessions
    assert_exact(attempt, model_server)
    (usage,) = attempt.responses.values()
    assert usage.response_id == model_server.requests()[0]["response_id"]
    assert (usage.model, usage.model_assumed) == (MODELS[provider], provider == "codex")
    assert int(began) <= usage.time.seconds <= time.time()
    assert "Déjà vu" in attempt.transcript


@each_provider
async def test_cache_is_inside_input_and_reasoning_inside_output(provider, ask, model_server):
    legs = {"in": 1000, "cache_read": 8000, "cache_write": 1000, "cache_write_1h": 400}
    attempt = await ask(provider, directive(**legs, out=500, reasoning=300))

    assert_exact(attempt, model_server)
    assert attempt.tokens == (10_000, 500)
    bill = model_server.bill()["billed"]
    for leg in ("cache_read", "cache_write", "cache_write_1h", "reasoning"):
        assert attempt.total(f"{leg}_tokens") == bill[leg]


@each_agent
async def test_tool_loop_counts_each_response(provider, ask, model_server, workspace):
    prompt = directive(tools=2, run='echo "$GREETING" | tee -a said', cache_read=5000)
    attempt = await ask(provider, prompt, env={"GREETING": "good day"})

    assert attempt.outcome.output == "step 1\n\nstep 2\n\nok"
    assert (workspace / "said").read_text() == "good day\n" * 2
    assert_exact(attempt, model_server)
    assert (len(attempt.responses), attempt.total("cache_read_tokens")) == (3, 15_000)
    assert "  good day\n" in attempt.transcript
    assert any("tee -a said" in activity for activity in attempt.activities)


@each_agent
async def test_subagent_counts_and_does_not_speak_for_the_call(provider, ask, model_server):
    prompt = directive(tag="A", subagent=1, sub_tools=1, sub_say="aside", **SUBAGENT)
    attempt = await ask(provider, prompt, model=WITH_SUBAGENTS[provider])

    assert model_server.billed("A.sub") == (14_000, 1800)
    assert_exact(attempt, model_server)
    assert "aside" not in attempt.outcome.output


@each_agent
async def test_subagent_with_the_same_response_id_counts(
    provider, ask, model_server, one_response_id
):
    attempt = await ask(provider, directive(subagent=1, **SUBAGENT), model=WITH_SUBAGENTS[provider])

    assert attempt.tokens == model_server.billed() and attempt.tokens[0] > 7000


@each_agent
async def test_subagent_cut_and_retried_is_a_lower_bound(provider, ask, model_server):
    prompt = directive(subagent=1, sub_cut=1, sub_say="x" * 1000, **SUBAGENT)
    attempt = await ask(provider, prompt, model=WITH_SUBAGENTS[provider])

    assert isinstance(attempt.outcome, Completed) and model_server.in_state("cut")
    assert not attempt.exact
    assert attempt.tokens[0] == model_server.reported()[0]
    assert attempt.tokens[1] <= model_server.reported()[1]


@each_agent
@pytest.mark.parametrize("tools", [0, 1])
async def test_subagent_cut_at_its_very_end_is_a_lower_bound(
    provider, tools, ask, model_server, late_cuts
):
    prompt = directive(subagent=1, sub_cut=1, sub_tools=tools, sub_say="x" * 1000, **SUBAGENT)
    attempt = await ask(provider, prompt, model=WITH_SUBAGENTS[provider])

    assert_lower_bound(attempt, model_server, model_server.reported())


# Claude Code has the model go on from the cut text, and Codex asks for the response again.
@pytest.mark.parametrize(
    ("provider", "output"), [("claude", "step 1\n\nokok"), ("codex", "step 1\n\nok")]
)
async def test_output_after_a_cut_at_the_very_end(provider, output, ask, model_server, late_cuts):
    attempt = await ask(provider, directive(tools=1, cut=2))

    assert attempt.outcome.output == output
    assert_lower_bound(attempt, model_server, model_server.reported())


@each_agent
async def test_subagent_without_usage_is_a_lower_bound(provider, ask, model_server):
    prompt = directive(subagent=1, sub_usage="none")
    attempt = await ask(provider, prompt, model=WITH_SUBAGENTS[provider])

    assert not attempt.exact
    assert attempt.tokens == model_server.reported() != model_server.billed()


@each_agent
async def test_stop_ends_a_background_subagent(provider, ask, model_server):
    prompt = directive(subagent=2, tools=1, run="sleep 60", sub_tools=1, sub_hang=2, **SUBAGENT)

    def subagent_hangs(attempt):
        return model_server.in_state("hanging") and attempt.tokens[0] >= 7200

    attempt = await ask.stop(provider, prompt, subagent_hangs, model=WITH_SUBAGENTS[provider])

    assert not attempt.exact
    assert all(
        ours <= told for ours, told in zip(attempt.tokens, model_server.reported(), strict=True)
    )
    await eventually(lambda: not model_server.in_state("hanging"))


@each_agent
@pytest.mark.parametrize("how", ["cut", "empty", "unmetered"])
async def test_compaction_that_loses_its_usage_is_a_lower_bound(
    provider, how, ask, model_server, spoil_request
):
    full = await ask(provider, directive(**{"in": 900_000}))
    # Claude Code asks twice for a summary, and passes over a failure of the second request.
    spoil_request(2 if provider == "claude" else 1, how)
    later = await ask(provider, directive(), session_id=full.session_id)
    full.responses |= later.responses

    assert "compacting the conversation" in later.activities
    assert isinstance(later.outcome, Completed) and not later.exact
    assert full.tokens[0] == model_server.reported()[0]
    assert full.tokens[1] <= model_server.reported()[1]


@each_agent
async def test_compaction_counts(provider, ask, model_server):
    full = await ask(provider, directive(**{"in": 900_000}))
    later = await ask(provider, directive(), session_id=full.session_id)
    full.responses |= later.responses

    assert "compacting the conversation" in later.activities
    assert len(model_server.requests()) > 2 and later.exact
    assert_exact(full, model_server)


@each_agent
@pytest.mark.parametrize("fork", [False, True])
async def test_continued_session_is_not_charged_its_history(
    provider, fork, ask, model_server, sent
):
    first = await ask(provider, directive(tag="A", say="remember me", out=50, **{"in": 900}))
    prompt = directive(tag="B", out=30, **{"in": 600})
    second = await ask(provider, prompt, session_id=first.session_id, fork_session=fork)

    assert "remember me" in json.dumps(sent[-1])
    assert second.outcome == Completed("ok", session_id=second.session_id)
    assert (second.session_id != first.session_id) == fork
    assert second.tokens == (600, 30)
    assert_exact(second, model_server, "B")


@each_agent
async def test_session_goes_on_after_a_stop(provider, ask, model_server):
    waiting = hanging(model_server, {"claude": 200, "codex": 100}[provider])
    first = await ask.stop(provider, directive(tools=1, hang=2), waiting)
    prompt = directive(tag="B", subagent=1, **SUBAGENT)
    second = await ask(provider, prompt, session_id=first.session_id)

    assert_exact(second, model_server, "B")


@each_agent
async def test_unknown_session_fails_before_sending(provider, ask):
    attempt = await ask(provider, directive(), session_id="3f2b1c9e-0000-4000-8000-000000000000")

    assert "3f2b1c9e" in attempt.outcome.error
    assert attempt.outcome.kind is FailureKind.SESSION_LOST
    assert not attempt.sent


@each_agent
async def test_overload_then_success_is_exact(provider, ask, model_server):
    attempt = await ask(provider, directive(fail=529, fail_times=1))

    assert isinstance(attempt.outcome, Completed) and model_server.in_state("failed")
    assert_exact(attempt, model_server)


@each_plain_api
@pytest.mark.parametrize(("status", "words"), [(529, "overloaded"), (429, "rate limit")])
async def test_library_leaves_retrying_to_the_engine(provider, status, words, ask, model_server):
    attempt = await ask(provider, directive(fail=status, fail_times=1))

    assert words in attempt.outcome.error
    assert len(model_server.requests()) == 1
    assert attempt.exact and not attempt.responses


@each_provider
async def test_refusal_costs_exactly_nothing(provider, ask):
    attempt = await ask(provider, directive(fail=400))

    assert "scripted failure" in attempt.outcome.error
    assert attempt.exact and not attempt.responses


@each_agent
async def test_failure_keeps_earlier_responses(provider, ask, model_server):
    attempt = await ask(provider, directive(tools=1, fail=400, fail_at=2))

    assert isinstance(attempt.outcome, Failed) and attempt.tokens == (100, 20)
    assert_exact(attempt, model_server)


@pytest.mark.parametrize(("provider", "tokens"), [("claude", (300, 41)), ("codex", (200, 40))])
async def test_cut_and_retried_stream_is_a_lower_bound(provider, tokens, ask, model_server):
    attempt = await ask(provider, directive(tools=1, cut=2, say="x" * 1000))

    assert attempt.outcome.output == "step 1\n\n" + "x" * 1000
    assert_lower_bound(attempt, model_server, tokens)


@pytest.mark.parametrize(("provider", "tokens"), [("anthropic", (100, 1)), ("openai", (0, 0))])
async def test_cut_stream_fails_as_transient(provider, tokens, ask, model_server):
    attempt = await ask(provider, directive(cut=1))

    assert "network error" in attempt.outcome.error and len(model_server.requests()) == 1
    assert_lower_bound(attempt, model_server, tokens)


@each_provider
async def test_missing_usage_is_unknown_and_not_zero(provider, ask):
    attempt = await ask(provider, directive(usage="none"))

    assert isinstance(attempt.outcome, Completed)
    assert attempt.short and not attempt.responses


@each_provider
@pytest.mark.parametrize("fault", ["negative", "string", "nan"])
async def test_bad_usage_is_passed_on_or_short(provider, fault, ask, scrubbed_env):
    config = Path(scrubbed_env["HOME"], ".codex", "config.toml")
    config.write_text(config.read_text().replace("wire_api", "stream_max_retries = 0\nwire_api"))

    attempt = await ask(provider, directive(usage=fault))

    assert not attempt.exact and attempt.tokens == (0, 0)
    counts = [usage.input_tokens for usage in attempt.responses.values()]
    if fault == "negative":
        assert counts == [-100]
    else:
        assert all(map(math.isnan, counts)) and (counts or provider in AGENTS)


@pytest.mark.parametrize(
    ("provider", "responses", "tokens"),
    [
        ("claude", 3, (300, 41)),
        ("codex", 3, (200, 40)),
        ("anthropic", 1, (100, 1)),
        ("openai", 1, (0, 0)),
    ],
)
async def test_stop_keeps_what_was_reported(provider, responses, tokens, ask, model_server):
    prompt = directive(tools=responses - 1, hang=responses, say="x" * 1000)
    attempt = await ask.stop(provider, prompt, hanging(model_server, tokens[0]))

    assert attempt.sent and attempt.tokens == model_server.reported() == tokens
    assert {usage.model for usage in attempt.responses.values()} <= {MODELS[provider]}
    assert bool(attempt.session_id) == PROVIDERS[provider].has_sessions
    await eventually(lambda: model_server.in_state("disconnected"))


@each_provider
async def test_stop_before_the_first_byte_reports_nothing(provider, ask, model_server):
    prompt = directive(delay_ms=60_000)
    attempt = await ask.stop(provider, prompt, lambda _: model_server.requests())

    assert attempt.sent and not attempt.responses


@each_agent
async def test_stop_while_starting_leaves_nothing_behind(provider, ask, model_server):
    attempt = await ask.stop(provider, directive(delay_ms=60_000), lambda a: a.processes())

    assert attempt.sent or not model_server.requests()


@each_agent
@pytest.mark.parametrize("continued", [False, True])
async def test_response_counts_while_its_tool_runs(provider, continued, ask, workspace):
    session_id = (await ask(provider, directive())).session_id if continued else ""

    def tool_runs(attempt):
        return (workspace / "began").exists() and attempt.tokens == (100, 20)

    prompt = directive(tools=1, run="touch began; sleep 60 | cat")
    attempt = await ask.stop(provider, prompt, tool_runs, session_id=session_id)

    assert attempt.tokens == (100, 20)


@each_agent
async def test_nothing_outlives_a_finished_call(provider, ask):
    attempt = await ask(provider, directive(tools=1, run="setsid sleep 60 >/dev/null 2>&1 &"))

    assert isinstance(attempt.outcome, Completed) and not attempt.processes()


@each_agent
async def test_crash_is_transient_and_a_lower_bound(provider, ask, model_server):
    waiting = hanging(model_server, {"claude": 200, "codex": 100}[provider])
    attempt = await ask.crash(provider, directive(tools=1, hang=2), waiting)

    assert "exited with code -9" in attempt.outcome.error
    assert not attempt.exact and attempt.tokens == model_server.reported()


@pytest.mark.parametrize("provider", ["claude", *PLAIN_APIS])
async def test_half_a_surrogate_pair_is_replaced(provider, ask):
    attempt = await ask(provider, directive(say="a\ud83db"))

    assert attempt.outcome.output == "a\ufffdb" and "a\ufffdb" in attempt.transcript


@each_provider
async def test_structured_output(provider, ask, model_server, sent):
    prompt = directive(json={"ok": True, "note": "très bien"})
    attempt = await ask(provider, prompt, output_schema=VERDICT)

    assert attempt.outcome == Completed('{"ok":true,"note":"très bien"}', True, attempt.session_id)
    assert '"ok": {"type": "boolean"}' in json.dumps(sent[0])
    assert_exact(attempt, model_server)


@each_provider
async def test_answer_that_misses_its_schema_fails_and_counts(provider, ask, model_server):
    attempt = await ask(provider, directive(json={"ok": "yes"}), output_schema=VERDICT)

    assert "does not match output_format: $.ok" in attempt.outcome.error
    assert attempt.tokens >= (100, 20)
    assert_exact(attempt, model_server)


@each_provider
async def test_system_prompt_and_effort_are_sent(provider, ask, sent):
    await ask(provider, directive(), system_prompt="Talk like a sailor.", effort="minimal")

    assert "Talk like a sailor." in json.dumps(sent[0])
    settings = sent[0].get("output_config") or sent[0].get("reasoning") or {}
    assert settings.get("effort", sent[0].get("reasoning_effort")) == "low"


@pytest.mark.parametrize("provider", ["claude", *PLAIN_APIS])
async def test_prompt_of_megabytes_arrives_whole(provider, ask, sent):
    text = "word " * 600_000
    attempt = await ask(provider, text + directive(), model="claude-sonnet-4-6[1m]")

    assert isinstance(attempt.outcome, Completed), attempt.outcome
    assert text in json.dumps(sent[-1]) and attempt.exact


@each_agent
async def test_prompt_past_the_programs_limit_costs_exactly_nothing(provider, ask, model_server):
    attempt = await ask(provider, "word " * 1_000_000)

    assert re.search("too long|maximum length", attempt.outcome.error)
    assert attempt.exact and not model_server.requests()


@each_agent
async def test_huge_tool_result(provider, ask):
    prompt = directive(tools=1, run="yes 0123456789 | head -c 20000000")
    attempt = await ask(provider, prompt)

    assert isinstance(attempt.outcome, Completed) and len(attempt.transcript) < 100_000


@each_provider
async def test_missing_login_is_one_line_and_nothing_is_sent(
    provider, ask, monkeypatch, scrubbed_env, model_server
):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name)
    if provider in PLAIN_APIS:
        monkeypatch.delenv(f"{provider.upper()}_BASE_URL")
    config = Path(scrubbed_env["HOME"], ".codex", "config.toml")
    own_api = f'openai_base_url = "{model_server.url}/v1"'
    config.write_text(config.read_text().replace('model_provider = "standin"', own_api))

    attempt = await ask(provider, directive())

    error = attempt.outcome.error
    assert error.startswith("authentication failed") and "\n" not in error
    assert error.endswith(PROVIDERS[provider].login_hint)
    assert not attempt.sent
    assert await asyncio.to_thread(find_login, provider) is None


@each_provider
def test_login_is_found_without_a_request(provider, scrubbed_process, model_server):
    assert find_login(provider)
    assert not model_server.requests()


@each_provider
async def test_refused_key_fails_fast(provider, ask, model_server):
    attempt = await ask(provider, directive(fail=401))

    assert attempt.outcome.error.startswith("authentication failed")
    assert len(model_server.requests()) <= 3
    assert attempt.exact and not attempt.responses


@each_provider
async def test_key_that_the_server_quotes_is_hidden(provider, ask, monkeypatch):
    key = f"dummy-key-for-{provider}"
    refuse = Handler.send_failure
    monkeypatch.setattr(Handler, "send_failure", lambda h, status, *_: refuse(h, status, key))
    env = {"ANTHROPIC_API_KEY": key, "OPENAI_API_KEY": key}

    attempt = await ask(provider, directive(fail=400), env=env)

    assert "[hidden]" in attempt.outcome.error
    assert key not in attempt.outcome.error + attempt.transcript


@each_plain_api
async def test_line_ends_after_key_and_address_are_ignored(provider, ask, scrubbed_env):
    names = (f"{provider.upper()}_API_KEY", f"{provider.upper()}_BASE_URL")
    attempt = await ask(provider, directive(), env={n: f"{scrubbed_env[n]}\r\n" for n in names})

    assert attempt.outcome == Completed("ok")


@each_plain_api
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("API_KEY", "two\nlines"),
        ("API_KEY", "\u2018quoted\u2019"),
        ("BASE_URL", "127.0.0.1:1"),
        ("BASE_URL", "http://127.0.0.1:1a"),
        ("BASE_URL", "http://127.0.0.1:99999"),
    ],
)
async def test_malformed_setting_is_named_and_not_quoted(provider, name, value, ask):
    variable = f"{provider.upper()}_{name}"
    with pytest.raises(InvalidArgument, match=variable) as raised:
        await ask(provider, directive(), env={variable: value})
    assert value not in str(raised.value)


@each_plain_api
@pytest.mark.parametrize("stream", ["<html>", "event: message_start\ndata: null"])
async def test_answer_that_is_not_the_apis_stream(provider, stream, ask, monkeypatch):
    deliver = Handler.deliver

    def deliver_as_it_is(handler, record, _frames, *rest):
        record.stream = False
        deliver(handler, record, [Frame(f"{stream}\n\n")], *rest)

    monkeypatch.setattr(Handler, "deliver", deliver_as_it_is)

    attempt = await ask(provider, directive())

    assert "not this API's stream" in attempt.outcome.error and not attempt.exact


@each_plain_api
async def test_unreachable_server_costs_exactly_nothing(provider, ask):
    nobody = {f"{provider.upper()}_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    attempt = await ask(provider, directive(), env=nobody)

    assert "network error" in attempt.outcome.error
    assert attempt.exact and not attempt.responses


@each_plain_api
async def test_plain_api_needs_a_model(provider, ask):
    attempt = await ask(provider, directive(), model="")

    assert "set `model`" in attempt.outcome.error and not attempt.sent


@each_agent
def test_login_hint_names_a_program_that_exists(provider, monkeypatch):
    monkeypatch.setenv("PATH", "")
    program = shlex.split(PROVIDERS[provider].login_hint.split("`")[1])[0]
    assert shutil.which(program)


def test_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "codex_cli_bin", None)

    with pytest.raises(FailedPrecondition, match=r"install .*\[codex\]"):
        check_available("codex")
    with pytest.raises(InvalidArgument, match="'pi' is not supported; use claude, codex"):
        check_available("pi")


def test_registry_imports_no_sdk():
    program = (
        "import sys; from executor_service.providers import PROVIDERS, check_available\n"
        "for name in PROVIDERS: check_available(name)\n"
        "print([p.name for p in PROVIDERS.values() if p.sdk_module in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
