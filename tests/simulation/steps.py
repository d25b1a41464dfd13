"""What the nodes do: spend tokens, take a while, and tell their Job what really happened."""

import asyncio

from executor_service.graph.outcomes import Failed
from executor_service.providers.request import Reply
from runtally_api.accounting.v1.events_pb2 import Usage
from tests.simulation.expectations import State
from tests.simulation.jobs import round_of
from tests.simulation.workflows import LOOP_ENDS, READINGS

# The jobs of the seed that is running, by name.
JOBS = {}
_LOOP_ROUNDS = 2


async def call(context):
    """The function of every `call` node."""
    head = context.inputs["task"]
    needs = _job_of(head).workflow.by_name[head.partition("|")[0]].needs
    task = "|".join([head, *[context.outputs.get(name, "none") for name in needs]])

    def report(work, tokens):
        context.report_usage(model=work.name, input_tokens=tokens, output_tokens=0)

    result = await _perform(task, report)
    if result is State.FAILED:
        raise RuntimeError("the step failed")
    return result


async def ask(request, attempt):
    """The provider of every `prompt` node. Like a real one, it repeats a running figure."""

    def report(work, partial):
        figures = {"input_tokens": work.tokens, "output_tokens": 0, "partial": partial}
        attempt.report(Usage(model=work.name, response_id="response", **figures))

    attempt.mark_sent()
    result = await _perform(
        request.prompt, lambda work, _: report(work, True), lambda work: report(work, False)
    )
    return Failed("the model refused") if result is State.FAILED else Reply(result)


def _job_of(task):
    return JOBS[task.split("|")[2]]


async def _perform(task, report, finish=lambda _: None):
    job, world = _job_of(task), asyncio.get_running_loop().world
    work, random = job.begin(job.with_checkout(task)), world.random
    try:
        for _ in range(random.randint(1, 2)):
            tokens = random.randint(1, 1000)
            work.tokens += tokens
            report(work, tokens)
            if seconds := random.choice((0, 0.01, 0.03, 0.1)):
                await asyncio.sleep(seconds)
        if world.strikes("slow node", work.name):
            await asyncio.sleep(random.uniform(0.4, 2))
    except asyncio.CancelledError:
        job.end(work, State.FAILED if work.node.times_out else State.WAITING)
        raise
    finish(work)
    job.end(work, State.FAILED if world.strikes("failed node", work.name) else _output(work, world))
    return work.result


def _output(work, world):
    if work.node.gives == "reading":
        return world.random.choice(READINGS)
    if work.node.gives == "round":
        number = round_of(work.task)
        return f"{work.name} round {number}" + f". {LOOP_ENDS}" * (number == _LOOP_ROUNDS)
    return "same" if work.node.gives == "same" else work.name
