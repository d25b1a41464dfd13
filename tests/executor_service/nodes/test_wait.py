"""Waits for a time, an event and an answer, through the embedded services."""

import asyncio
import json
import time

import pytest

from runtally.client import rpc_errors, status_name
from runtally_api.executor.v1 import executor_pb2 as api
from service_kit.errors import FailedPrecondition, InvalidArgument
from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs
from tests.support.steps import load_node
from tests.support.waiting import eventually

project = projects.project


async def signal(client, run, event, payload=""):
    with rpc_errors():
        request = api.SignalRunRequest(run_id=run.run_id, event=event, payload=payload)
        await client.executor.SignalRun(request)


async def wake(client):
    return (await client.executor.WakeRuns(api.WakeRunsRequest())).runs


async def woken(client, run):
    await eventually(lambda: wake(client))
    return await client.wait(run.run_id)


async def output_of(client, run, node):
    return json.loads(await client.output(run.run_id, node))


async def test_a_duration_starts_once_and_the_run_goes_on_when_it_is_due(project):
    project.workflow("main", "nodes: [{id: cool, wait: {duration_ms: 2500}}]")
    async with project.client() as client:
        paused = await project.start(client, wait=True)
        assert paused.pause.reason == "wait" and not await wake(client)
        early = await client.resume(paused.run_id, wait=True)
        assert early.pause.until == paused.pause.until
        assert status_name(await woken(client, paused)) == "completed"
        output = await output_of(client, paused, "cool")
        assert output["status"] == "satisfied" and output["waited_ms"] >= 2500


async def test_each_iteration_of_a_sub_run_takes_its_own_signal(project):
    project.workflow(
        "child",
        """
        nodes:
          - id: poll
            loop_group:
              max_iterations: 3
              until_bash: grep -q green <<< $ci.output.payload
              nodes: [{id: ci, wait: {event: checks.done, deadline_ms: 600000}}]
        """,
    )
    project.workflow("main", "nodes: [{id: sub, workflow: child}]")
    async with project.client() as client:
        run = await project.start(client, wait=True)
        with pytest.raises(FailedPrecondition, match=r"it waits for checks\.done"):
            await signal(client, run, "checks")
        with pytest.raises(InvalidArgument, match="not JSON"):
            await signal(client, run, "checks.done", "{")
        await signal(client, run, "checks.done", '{"state": "red"}')
        with pytest.raises(FailedPrecondition, match="not waiting"):
            await signal(client, run, "checks.done", '"sent twice"')
        assert (await woken(client, run)).pause.reason == "wait" and not await wake(client)
        await signal(client, run, "checks.done", '{"state": "green"}')
        assert status_name(await woken(client, run)) == "completed"
        output = await output_of(client, run, "sub")
        assert (output["status"], output["payload"]) == ("satisfied", {"state": "green"})


async def test_waits_end_while_another_branch_is_at_work(project):
    project.workflow(
        "main",
        """
        nodes:
          - {id: slow, bash: "until [ -e timed ] && [ -e told ]; do sleep 0.05; done"}
          - id: rounds
            loop_group:
              max_iterations: 2
              until_bash: '[ "$(wc -l < steps)" = 2 ]'
              nodes:
                - {id: step, bash: echo x >> steps}
                - {id: never, wait: {event: never, deadline_ms: 100}, depends_on: [step]}
          - {id: timed, bash: touch timed, depends_on: [rounds]}
          - {id: go, wait: {event: go, deadline_ms: 600000}}
          - {id: told, bash: touch told, depends_on: [go]}
        """,
    )
    async with project.client() as client:
        run = await project.start(client, wait=False)
        await eventually(lambda: asyncio.to_thread((project.folder / "timed").exists))
        await signal(client, run, "go")
        done = await client.wait(run.run_id)
        assert (status_name(done), done.invocation) == ("completed", 1)
        assert (await output_of(client, run, "rounds"))["status"] == "expired"
    assert project.lines("steps") == ["x", "x"]


async def test_attention_in_its_four_forms(project):
    run = await project.run(
        """
        nodes:
          - {id: plan, bash: "echo '[{\\"id\\": \\"main\\"}, {\\"id\\": \\"dev\\"}]'"}
          - {id: a, wait: {attention: Found anything}, depends_on: [plan]}
          - {id: b, wait: {attention: Ship, form: approval}, depends_on: [a]}
          - {id: c, wait: {attention: Base, form: select, options: $plan.output}, depends_on: [b]}
          - id: d
            depends_on: [c]
            wait: {attention: Which, form: multi_select, options: [{id: x, label: X}, {id: y}]}
        """
    )
    run = await project.decide(run, "approve", "a typo")
    run = await project.decide(run, "reject", "not yet")
    assert run["gate"]["decisions"] == ["main", "dev"]
    run = await project.decide(run, "dev")
    for wrong in ("x,x", "x,z", ""):
        with pytest.raises(InvalidArgument):
            await project.decide(run, wrong)
    run = await project.decide(run, "y,x")
    assert [json.loads(outputs(run)[name]) for name in "abcd"] == [
        {"text": "a typo"},
        {"decision": "reject", "text": "not yet"},
        {"decision": "dev", "text": ""},
        {"decisions": ["y", "x"], "text": ""},
    ]


async def test_a_gate_shows_its_reply_fails_at_its_deadline_and_asks_anew_on_resume(project):
    project.workflow(
        "main",
        """
        nodes:
          - {id: plan, bash: echo the plan}
          - {id: gate, approval: {message: Go on, deadline_ms: 2000}, depends_on: [plan]}
        """,
    )
    async with project.client() as client:
        paused = await project.start(client, wait=True)
        assert (paused.pause.reason, paused.gate.reply) == ("gate", "the plan")
        await asyncio.sleep(paused.gate.deadline.ToMilliseconds() / 1000 + 0.01 - time.time())
        with pytest.raises(FailedPrecondition, match="run out"):
            await client.decide(paused.run_id, "approve")
        assert "nobody answered" in (await woken(client, paused)).error
        again = await client.resume(paused.run_id, wait=True)
        assert again.gate.gate_id not in ("", paused.gate.gate_id)


@pytest.mark.parametrize(
    ("wait", "error"),
    [
        ({}, "exactly one"),
        ({"duration_ms": 5, "until": "2027-01-05T22:00:00Z"}, "exactly one"),
        ({"event": "e"}, "needs `deadline_ms`"),
        ({"until": "2027-01-05 22:00"}, "with its zone"),
        ({"attention": "?", "form": "select"}, "`options` go with"),
        ({"attention": "?", "form": "select", "options": [{"id": "a"}] * 2}, "must differ"),
        ({"duration_ms": 5, "form": "approval"}, "go with `attention`"),
    ],
)
def test_a_wait_that_cannot_work_does_not_load(wait, error):
    with pytest.raises(InvalidArgument, match=error):
        load_node({"wait": wait})


async def test_an_event_whose_name_turns_out_empty_fails_the_wait(project):
    run = await project.run("""
        nodes:
          - {id: name, bash: "true"}
          - {id: ci, depends_on: [name], wait: {event: $name.output, deadline_ms: 0.001}}
    """)
    assert run["status"] == "failed" and "`event` is empty" in run["error"]
