"""Calls that share a process of the real agent programs fare as they would each in its own."""

import asyncio
import json
import uuid

import pytest

from executor_service.providers import idle_processes
from executor_service.providers.idle_processes import IdleProcesses
from tests.support.calls import AGENTS, directive, processes_with
from tests.support.waiting import eventually

each_agent = pytest.mark.parametrize("provider", AGENTS)


class Run:
    """Makes calls as one invocation does."""

    def __init__(self, ask):
        self._ask, self.idle, self._env = ask, IdleProcesses(), {"RUN": uuid.uuid4().hex}

    def fields(self, after=None, **fields):
        session = {"session_id": after.session_id, "fork_session": True} if after else {}
        return {"env": self._env, "idle_processes": self.idle, **session, **fields}

    async def __call__(self, provider, prompt, after=None, **fields):
        attempt = await self._ask(provider, prompt, **self.fields(after, **fields))
        attempt.pids = self.pids()
        return attempt

    def pids(self):
        return {process.pid for process in processes_with("RUN", self._env["RUN"])}


@pytest.fixture
async def run(ask, monkeypatch):
    # What is kept must not depend on this machine's speed.
    monkeypatch.setattr(idle_processes, "_IDLE_SECONDS", 600)
    monkeypatch.setattr("executor_service.providers.codex.connection._CLOSE_THREAD_SECONDS", 60)
    yield (run := Run(ask))
    await run.idle.end_all()
    assert not run.pids()


def words_in(body):
    return [word for word in ("ALPHA", "BRAVO", "CHARLIE", "DELTA") if word in json.dumps(body)]


@each_agent
async def test_each_call_has_its_own_figures_and_history(provider, run, sent, model_server):
    schema = {"output_schema": {"type": "object"}}
    first = await run(provider, f"ALPHA {directive(tag='a', json={})}", **schema)
    second = await run(provider, f"BRAVO {directive(tag='b', tools=1, json={})}", first, **schema)
    assert words_in(sent[-1]) == ["ALPHA", "BRAVO"]
    fresh = await run(provider, f"CHARLIE {directive(tag='c', json={}, out=7)}", **schema)
    assert words_in(sent[-1]) == ["CHARLIE"]
    assert first.pids == second.pids == fresh.pids and len(first.pids) == 1

    branch = await run(provider, f"DELTA {directive(tag='d')}", first)
    assert words_in(sent[-1]) == ["ALPHA", "DELTA"]

    calls = {"a": first, "b": second, "c": fresh, "d": branch}
    assert len({call.outcome.session_id for call in calls.values()}) == len(calls)
    for tag, call in calls.items():
        assert call.exact and call.tokens == model_server.billed(tag)


@each_agent
async def test_a_call_that_was_stopped_goes_on_with_its_own_work(
    provider, run, ask, model_server, sent
):
    first = await run(provider, f"ALPHA {directive(say='first answer')}")
    stopped = await ask.stop(
        provider,
        f"BRAVO {directive(tag='b', hang=1)}",
        lambda attempt: attempt.session_id and model_server.in_state("hanging"),
        **run.fields(first),
    )
    assert not run.pids()

    goes_on = {"session_id": stopped.session_id, "goes_on": True, "takes_earlier_answer": True}
    last = await run(provider, directive(tag="c", say="second answer"), **goes_on)

    assert last.outcome.output == "second answer" and words_in(sent[-1]) == ["ALPHA", "BRAVO"]
    assert last.exact and last.tokens == model_server.billed("c")


async def test_a_prompt_that_never_reached_a_shared_session_gets_no_earlier_answer(run):
    first = await run("claude", directive())

    lost = {"session_id": f"{first.session_id}#2", "takes_earlier_answer": True}
    for way in ("goes_on", "fork_session"):
        attempt = await run("claude", directive(), **lost, **{way: True})

        assert "does not hold the prompt" in attempt.outcome.error and not attempt.sent


@pytest.mark.parametrize(
    ("provider", "script"),
    [
        ("claude", {"tools": 1, "run": "setsid sleep 300 >/dev/null 2>&1 &"}),
        ("claude", {"tools": 1, "run": "mkdir below && cd below"}),
        ("claude", {"subagent": 1}),
        ("codex", {"subagent": 1}),
    ],
)
async def test_a_call_that_leaves_something_behind_ends_its_process(provider, script, run):
    attempt = await run(provider, directive(**script), model="")

    assert attempt.outcome.output and not attempt.pids


async def test_other_options_or_settings_get_a_new_process(run, workspace, sent):
    first = await run("claude", directive())
    limited = await run("claude", directive(), first, allowed_tools=("Read",))
    assert [tool["name"] for tool in sent[-1]["tools"]] == ["Read"] and limited.pids > first.pids

    hook = {"type": "command", "command": "echo >> starts"}
    settings = {"permissions": {"deny": ["Bash"]}, "hooks": {"SessionStart": [{"hooks": [hook]}]}}
    (workspace / ".claude").mkdir()
    (workspace / ".claude/settings.json").write_text(json.dumps(settings))
    guarded = await run("claude", directive(), first)

    assert "Bash" not in [tool["name"] for tool in sent[-1]["tools"]]
    # The next call must have its SessionStart too.
    assert (workspace / "starts").exists() and guarded.pids == limited.pids


async def test_claude_keeps_its_mcp_servers(run, oracle):
    first = await run("claude", directive(), mcp=oracle)
    second = await run("claude", directive(), first, mcp=oracle)

    assert first.pids == second.pids and len(first.pids) == 2


async def test_codex_has_an_empty_temporary_folder_for_each_call(run):
    script = directive(tools=1, run='echo "has[$(ls $TMPDIR | grep mine)]"; touch $TMPDIR/mine')
    first, second = await run("codex", script), await run("codex", script)

    assert first.pids == second.pids and "  has[]\n" in second.transcript


class Fake:
    is_running = is_reusable = True

    def __init__(self):
        self.has_started = asyncio.Event()

    async def end(self):
        self.is_running = False


async def test_few_are_idle_and_not_for_long(monkeypatch):
    monkeypatch.setattr(idle_processes, "_IDLE_SECONDS", 0.05)
    idle, processes = IdleProcesses(), [Fake() for _ in range(10)]
    for process in processes:
        idle.keep(process)

    taken = await idle.take_or_make(Fake, bool, Fake)

    assert taken is processes[-idle_processes._MOST_IDLE]
    await eventually(lambda: [each for each in processes if each.is_running] == [taken])


async def test_starts_wait_for_a_core_but_not_for_a_start_that_hangs(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    monkeypatch.setattr(idle_processes, "_BUSY_START_SECONDS", 0.05)
    idle = IdleProcesses()
    hanging = await idle.take_or_make(Fake, bool, Fake)
    waiting = asyncio.create_task(idle.take_or_make(Fake, bool, Fake))
    await asyncio.sleep(0)
    assert not waiting.done()

    idle.keep(finished := Fake())

    assert await waiting is finished and not hanging.has_started.is_set()
