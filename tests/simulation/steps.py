"""What the nodes do: spend tokens, take a while, and tell their Job what really happened."""

import asyncio
import json
import time

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Failed
from executor_service.providers.request import Reply
from runtally_api.accounting.v1.events_pb2 import Usage
from tests.simulation.expectations import State
from tests.simulation.jobs import round_of
from tests.simulation.workflows import LOOP_ENDS, READINGS

# The jobs of the seed that is running, by name.
JOBS = {}
_LOOP_ROUNDS = 2
_QUOTA_SECONDS = 0.7


async def call(context):
    """The function of every `call` node."""
    head = context.inputs["task"]
    job = _job_of(head)

    def output_of(name):
        output, field = context.outputs.get(name), job.workflow.field_of(name)
        return "none" if output is None else json.loads(output)[field[1:]] if field else output

    needs = job.workflow.by_name[head.partition("|")[0]].needs
    work = job.begin(job.with_checkout("|".join([head, *map(output_of, needs)])))

    def report(tokens):
        context.report_usage(model=work.name, input_tokens=tokens, output_tokens=0)

    result = await _perform(job, work, report)
    if result is State.FAILED:
        raise RuntimeError("the step failed")
    return result


async def ask(request, attempt):
    """The provider of every model node. Like a real one, it repeats a running figure."""
    # A driver takes a few turns to send, and a lapsed lease stops it before then. No lease can
    # cover a freeze between the last look and the send, so the simulation puts none there.
    process = asyncio.get_running_loop()
    while process.time() < process.thawed_at + 0.001:
        await asyncio.sleep(0.001)
    if attempt.stopped:
        return Failed("it was stopped before it was sent")
    if attempt.continues:
        # An agent goes on with what its session was asked, whatever is wanted now.
        session = attempt.continues.session_id
        job = JOBS[session.split("-")[1]]
        work = job.begin(next(each.task for each in job.works if each.name == session), session)
    else:
        job = _job_of(request.prompt)
        work = job.begin(job.with_checkout(request.prompt))

    def report(partial):
        figures = {"input_tokens": work.tokens, "output_tokens": 0, "partial": partial}
        attempt.report(Usage(model=work.name, response_id="response", **figures))

    attempt.mark_sent()
    if work.node.kind == "agent":
        attempt.set_session(work.session)
    result = await _perform(job, work, lambda _: report(partial=True))
    report(partial=False)
    if result is State.WAITING:
        return Failed("the limit is used up", FailureKind.QUOTA, time.time() + _QUOTA_SECONDS)
    return Failed("the model refused") if result is State.FAILED else Reply(result)


def _job_of(task):
    return JOBS[task.split("|")[2]]


async def _perform(job, work, report):
    world = work.process.world
    random = world.random
    try:
        for _ in range(random.randint(1, 2)):
            tokens = random.randint(1, 1000)
            work.tokens += tokens
            report(tokens)
            if seconds := random.choice((0, 0.01, 0.03, 0.1)):
                await asyncio.sleep(seconds)
        if world.strikes("slow node", work.name):
            await asyncio.sleep(random.uniform(0.4, 2))
    except asyncio.CancelledError:
        job.end(work, State.FAILED if work.node.times_out else State.WAITING)
        raise
    if work.node.kind == "agent" and world.strikes("used-up quota", work.name):
        work.retry_at = world.now + _QUOTA_SECONDS
        job.end(work, State.WAITING)
    elif world.strikes("failed node", work.name):
        job.end(work, State.FAILED)
    else:
        job.end(work, _output(work, world))
    return work.result


def _output(work, world):
    if work.node.gives == "reading":
        return world.random.choice(READINGS)
    if work.node.gives == "round":
        number = round_of(work.task)
        return f"{work.name} round {number}" + f". {LOOP_ENDS}" * (number == _LOOP_ROUNDS)
    return "same" if work.node.gives == "same" else work.name
