"""What the `call` nodes of the workload run, inside the executors."""

import asyncio
import os
import pkgutil
import random
import signal
import threading
import time
from pathlib import Path
from unittest import mock

MODEL = "claude-sonnet-4-6"


def _note(context, what, tokens=(0, 0)):
    line = [what, context.run_id, context.inputs["node"], "-", time.time(), *tokens]
    with open(os.environ["NODE_RECORD"], "a") as record:
        record.write(" ".join(map(str, line)) + "\n")


def _spend(context):
    tokens = random.randrange(100, 1000), random.randrange(1, 100)
    _note(context, "spent", tokens)
    context.report_usage(model=MODEL, input_tokens=tokens[0], output_tokens=tokens[1])


def on_a_thread(context):
    _note(context, "began")
    _spend(context)
    time.sleep(context.inputs["seconds"])
    _spend(context)
    return "done"


async def on_the_loop(context):
    _note(context, "began")
    _spend(context)
    await asyncio.sleep(context.inputs["seconds"])
    return "done"


async def reports_once_released(context):
    """For a node named `a`. Its usage and its end reach the outbox in one commit."""
    (Path.home() / "a.tally").write_text("x")
    while not (Path.home() / "a.released").exists():
        await asyncio.sleep(0.01)
    context.report_usage(model=MODEL, input_tokens=40, output_tokens=4)


def freezes_before(context):
    """Its executor will freeze once, on reaching the function that the input `target` names."""
    original = pkgutil.resolve_name(context.inputs["target"])

    def frozen_first(*arguments, **keys):
        patch.stop()
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
        return original(*arguments, **keys)

    patch = mock.patch(context.inputs["target"], frozen_first)
    patch.start()
