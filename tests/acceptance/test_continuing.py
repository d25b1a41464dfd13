"""Interrupted calls of the real agent programs go on in their sessions. `make bench` has more."""

import json
import signal
from pathlib import Path

import pytest

from tests.support.calls import AGENTS, MODELS, directive
from tests.support.interruptions import SUBSCRIPTION, Job
from tests.support.waiting import wait_until


def tokens(usage):
    return usage["input_tokens"], usage["output_tokens"]


def assert_whole(run, job, *, extra, exact):
    assert run["nodes"]["job"]["output"] == job.whole_output
    assert (job.billed, job.edits) == (job.responses + extra, job.responses - 1)
    assert tokens(run["usage"]) == tokens(run["completed_usage"]) == job.models.reported()
    assert run["usage"]["complete"] == exact


@pytest.mark.parametrize("provider", AGENTS)
def test_three_interruptions_cost_three_responses(provider, cli, model_server):
    job = Job(cli, model_server, provider)

    assert_whole(job.ctrl_c(5, 10, 15), job, extra=3, exact=False)


def test_a_detached_run_waits_out_a_quota(cli, model_server):
    cli.env |= SUBSCRIPTION
    job = Job(cli, model_server, "claude", 3)
    job.write(limit_s=5, fail_at=2)

    job.start("--detach").finish()

    assert_whole(job.completed(), job, extra=0, exact=True)
    assert len(model_server.in_state("failed")) == 1


def test_a_quota_and_a_gate_outlast_their_executors(cli, model_server):
    codex = {"provider": "codex", "model": MODELS["codex"]}
    nodes = [
        {"id": "plan", "prompt": directive(tag="plan", tools=2, limit_s=5, fail_at=2), **codex},
        {"id": "gate", "depends_on": ["plan"], "approval": {"message": "Go on?"}},
        # It has no directive, so the stand-in finds the plan's if the conversation is there.
        {"id": "build", "depends_on": ["gate"], "prompt": "Implement the plan.", **codex},
    ]
    cli.workflow("job", f"nodes: {json.dumps(nodes)}")
    cli.make_repository()
    job = Job(cli, model_server, "codex")
    executor = job.serve()
    job.start("--detach", "--empty").finish()

    for reason in ("quota", "gate"):
        wait_until(lambda r=reason: (cli.json("show", "last")["pause"] or {}).get("reason") == r)
        executor.stop()
        job.replace(executor)
    run = cli.json("approve", "last")

    assert run["status"] == "completed" and run["usage"]["complete"]
    assert tokens(run["usage"]) == model_server.billed("plan") == (400, 80)


def test_a_rollout_repeats_nothing(cli, model_server):
    job = Job(cli, model_server, "claude", 6)

    assert_whole(job.rollout(2), job, extra=0, exact=True)


def test_an_answer_that_arrived_unseen_is_counted_and_taken(cli, model_server):
    job = Job(cli, model_server, "codex", 3)
    go = cli.project / "go"
    job.write(run=f"echo x >> $ARTIFACTS_DIR/edits; until [ -e {go} ]; do sleep 0.05; done")
    process = job.start()
    wait_until(lambda: job.edits)
    job.wait_until_stored()
    process.send(signal.SIGSTOP)
    go.touch()
    (rollout,) = Path(cli.env["HOME"]).glob(".codex/sessions/**/rollout-*.jsonl")
    wait_until(lambda: "task_complete" in rollout.read_text())
    process.kill()

    assert_whole(job.resume().finish().json, job, extra=0, exact=False)
    assert not list(cli.home.rglob("*.scratch"))


@pytest.mark.parametrize("provider", AGENTS)
def test_a_subagent_in_flight_is_counted_once(provider, cli, model_server):
    job = Job(cli, model_server, provider, 2)
    subagent = {"sub_in": 7000, "sub_out": 900, "sub_tools": 2, "sub_hang": 3}
    # Codex's default model has subagents.
    job.write({"model": None}, subagent=1, **subagent)
    process = job.start()
    job.wait_for_hang(3)
    wait_until(lambda: cli.json("show", "last")["usage"]["output_tokens"] > 2 * 900)
    process.interrupt()
    process.finish(3)

    run = job.resume().finish().json

    assert not run["usage"]["complete"] and job.edits == 1
    reported_in, reported_out = model_server.reported()
    # Claude Code does not pass on the opening output figure of a subagent's cut response.
    counted = (reported_in, reported_out - (provider == "claude"))
    assert tokens(run["usage"]) == tokens(run["completed_usage"]) == counted
