"""Calls to all four providers, stopped in every way through the real command line."""

import json
import signal
from urllib.request import urlopen

import pytest

from tests.support.calls import AGENTS, MODELS, directive, processes_with
from tests.support.waiting import wait_until

# An agent hangs in its third response of 100/20, and a plain API in its only one.
REPORTED = {"claude": (300, 41), "codex": (200, 40), "anthropic": (100, 1), "openai": None}
# Generous for a loaded machine, and far below the two minutes for which a response hangs.
PROCESSES_END_SECONDS = 30


def write_workflow(cli, other_nodes=(), **keys):
    def node(provider):
        responses = 3 if provider in AGENTS else 1
        prompt = directive(tag=provider, tools=responses - 1, hang=responses, say="x" * 1000)
        return {"id": provider, "provider": provider, "model": MODELS[provider], "prompt": prompt}

    write_nodes(cli, [*(node(provider) | keys for provider in MODELS), *other_nodes])


def write_nodes(cli, nodes):
    cli.workflow("calls", f"nodes: {json.dumps(nodes)}")
    cli.make_repository()


def tokens(usage):
    return usage and (usage["input_tokens"], usage["output_tokens"])


def start_and_hang(cli, model_server):
    """Start the run, and return once every call hangs and what it reported is stored."""
    process = cli.spawn("run", "calls", "--json")
    wait_until(lambda: len(model_server.in_state("hanging")) == len(MODELS) or not process.alive)
    assert process.alive, process.stderr
    wait_until(lambda: tokens(cli.json("show", "last")["usage"]) == (600, 82))
    return process


def assert_agents_end(cli, model_server):
    def agents():
        marked = processes_with("RUNTALLY_HOME", str(cli.home))
        return [process for process in marked if "ARTIFACTS_DIR" in process.info["environ"]]

    wait_until(lambda: not agents(), PROCESSES_END_SECONDS)
    wait_until(lambda: not model_server.in_state("hanging"), PROCESSES_END_SECONDS)


def assert_usage_kept(run, model_server, state, reason):
    calls = {call["node"]: call for call in run["stopped_calls"] if call["node"] in MODELS}
    assert {name: tokens(call["usage"]) for name, call in calls.items()} == REPORTED
    for name, call in calls.items():
        assert (call["state"], call["stop_reason"]) == (state, reason)
        assert bool(call["session_id"]) == (name in AGENTS)
        assert not run["nodes"][name]["output"]
        if call["usage"]:
            assert not call["usage"]["complete"]
            assert [tokens(each) for each in call["usage_by_model"].values()] == [REPORTED[name]]
            assert next(iter(call["usage_by_model"])).startswith(MODELS[name])
    assert tokens(run["usage"]) == model_server.reported() == (600, 82)
    assert not run["usage"]["complete"] and not run["usage"]["cost_complete"]
    assert len(model_server.requests()) == 8


def test_superseded(cli, model_server):
    check = {"id": "check", "bash": f"until [ -e {cli.project}/fail ]; do sleep 0.05; done; exit 1"}
    write_workflow(cli, [check], superseded_by=["check"])
    process = start_and_hang(cli, model_server)

    cli.write("fail", "")

    assert_usage_kept(process.finish(1).json, model_server, "stopped", "superseded")
    assert_agents_end(cli, model_server)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("limit", ["timeout", "idle_timeout"])
def test_timed_out(limit, cli, model_server):
    # On a loaded machine a short limit can pass before the calls have got as far as hanging.
    for milliseconds in (4000, 15_000, 45_000):
        urlopen(f"{model_server.url}/reset", data=b"").close()
        write_workflow(cli, **{limit: milliseconds})
        run = cli.json("run", "calls", status=1)
        if tokens(run["usage"]) == (600, 82) and len(model_server.requests()) == 8:
            break

    assert_usage_kept(run, model_server, "stopped", limit)
    assert_agents_end(cli, model_server)


def test_cancelled_from_another_process(cli, model_server):
    write_workflow(cli)
    process = start_and_hang(cli, model_server)

    cli("cancel", "last")

    run = process.finish(1).json
    assert run["status"] == "cancelled"
    assert_usage_kept(run, model_server, "uncertain", "cancelled")
    assert_agents_end(cli, model_server)


def test_ctrl_c_which_reaches_the_agents_too(cli, model_server):
    write_workflow(cli)
    process = start_and_hang(cli, model_server)

    process.interrupt()

    assert_usage_kept(process.finish(3).json, model_server, "stopped", "shutdown")
    assert_agents_end(cli, model_server)


def test_executor_killed(cli, model_server):
    write_workflow(cli)
    process = start_and_hang(cli, model_server)

    process.send(signal.SIGKILL)

    process.finish(-signal.SIGKILL)
    assert_agents_end(cli, model_server)
    assert_usage_kept(cli.json("show", "last"), model_server, "uncertain", "lease_lost")


def test_finished_calls_are_complete_and_equal_the_bill(cli, model_server):
    def node(name, provider, **keys):
        prompt = directive(tag=name, tools=1, subagent=1, cache_read=50)
        return {
            "id": name,
            "provider": provider,
            "model": MODELS[provider],
            "prompt": prompt,
        } | keys

    names = [f"{provider}{turn}" for provider in MODELS for turn in (1, 2)]
    before = [[], *([name] for name in names[:-1])]
    write_nodes(cli, [node(n, n[:-1], depends_on=b) for n, b in zip(names, before, strict=True)])

    run = cli.json("run", "calls")

    assert run["usage"]["complete"] and run["usage"]["cost_complete"]
    for name in names:
        assert tokens(run["nodes"][name]["usage"]) == model_server.billed(name)


def test_answer_that_missed_its_schema_is_paid_for_too(cli, model_server):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    ask = {"id": "ask", "provider": "anthropic", "model": MODELS["anthropic"]}
    script = {"id": "script", "bash": f"cat {cli.project}/prompt", "always_run": True}
    ask |= {"prompt": "$script.output", "depends_on": ["script"], "output_format": schema}
    write_nodes(cli, [script, ask])
    cli.write("prompt", directive(json={"ok": "maybe"}, out=10))
    cli("run", "calls", status=1)
    cli.write("prompt", directive(json={"ok": True}, out=12, **{"in": 120}))

    run = cli.json("resume", "last")

    assert tokens(run["usage"]) == model_server.billed() == (220, 22)
    assert (run["usage"]["cost_usd"], run["usage"]["complete"]) == ("0.00099", True)
    assert tokens(run["completed_usage"]) == (120, 12)


def test_a_cut_stream_that_the_agent_retries_succeeds_as_a_lower_bound(cli, model_server):
    # Codex reports nothing of the cut response, so only the attempt's own mark tells.
    node = {"id": "a", "provider": "codex", "model": MODELS["codex"], "prompt": directive(cut=1)}
    write_nodes(cli, [node])

    run = cli.json("run", "calls")

    assert tokens(run["usage"]) == model_server.reported() != model_server.billed()
    assert run["calls"][0]["state"] == "completed" and not run["metadata"]["usage"]["complete"]
