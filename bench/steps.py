"""The functions that the benchmark's `call` nodes run: the same work as the peers' steps."""

from typing import Any

gate = {"open": True}


def work(context: Any) -> str:
    context.report_usage(input_tokens=40, output_tokens=4, model="claude-sonnet-4-6")
    return "ok"


def last_step(_context: Any) -> None:
    if not gate["open"]:
        raise RuntimeError("planned failure")
