"""The functions that the benchmark's `call` nodes run: the same work as the peers' steps."""

import os
from collections import Counter
from typing import Any

iterations: Counter[str] = Counter()


def work(context: Any) -> str:
    context.report_usage(input_tokens=40, output_tokens=4, model="claude-sonnet-4-6")
    return "ok"


async def async_work(context: Any) -> str:
    return work(context)


def last_step(context: Any) -> None:
    if context.message and os.path.exists(context.message):
        raise RuntimeError("planned failure")


def megabyte(context: Any) -> str:
    return work(context) * 500_000


def chatty(context: Any) -> None:
    for _ in range(int(context.message)):
        work(context)


def items(context: Any) -> list[int]:
    return list(range(int(context.message)))


def until_the_last_iteration(context: Any) -> str:
    work(context)
    iterations[context.run_id] += 1
    return "DONE" if iterations[context.run_id] == int(context.message) else "more"
