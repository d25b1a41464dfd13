"""Prints how a run stands: its result or its cause, its totals, and the command to give next."""

import re
import shlex
from datetime import UTC
from decimal import Decimal

import click
from google.protobuf.timestamp_pb2 import Timestamp

from runtally.cli.output import emit, emit_json
from runtally.client import AsyncClient, is_active
from runtally.reports import figures
from runtally.reports.gather import gather_run, read_output
from runtally.reports.plain_text import aligned, one_line, printable
from runtally.reports.run_json import run_json
from runtally.reports.run_view import RunView, starting_point
from runtally.reports.summary import run_summary
from runtally_api.accounting.v1.events_pb2 import STOP_REASON_BUDGET
from runtally_api.executor.v1.executor_pb2 import Run

_LONGEST_RESULT = 6000
_HAS_PASSWORD = re.compile(r"://[^/]*:.*@|password", re.IGNORECASE)


async def print_run(client: AsyncClient, run_id: str, as_json: bool) -> None:
    executor = client.services.optional_executor
    view = await gather_run(executor, client.accounting, run_id, large_outputs=as_json)
    if as_json:
        emit_json(run_json(view))
        return
    result = ""
    if view.status == "completed" and (node := view.nodes.get(view.run.result_node_id)):
        result = await read_output(client.accounting, view.run.run_id, node.record)
    emit(printable(describe(view, result)))


def describe(view: RunView, result: str) -> str:
    # The cause goes last, where the eye lands, instead of at the top of the summary.
    cause, view.run.error = view.run.error, ""
    summary = run_summary(view)
    view.run.error = cause
    run = view.run
    sections = [_result(run, result), [summary], _facts(run), _answers(run), _way_on(view)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def still_running(run: Run) -> list[str]:
    return [
        "The run goes on.",
        f"Watch it:   {_command('watch', run)}",
        f"Cancel it:  {_command('cancel', run)}",
    ]


def _result(run: Run, result: str) -> list[str]:
    if len(result) > _LONGEST_RESULT:
        return [f"{result[:_LONGEST_RESULT]}…", f"All of it: {_command('output', run)}"]
    return [result.rstrip()] if result.strip() else []


def _facts(run: Run) -> list[str]:
    directory = "Worktree" if run.branch else "Directory"
    until = f", until {local_time(run.pause.until)}" if run.pause.HasField("until") else ""
    rows = [
        ("Message", one_line(run.message, 80)),
        ("Outcome", run.outcome),
        ("Pause", run.pause.reason + until),
        ("Started by", run.owner),
        ("Project", "" if run.project == run.directory else run.project),
        ("Started from", starting_point(run)),
        (directory, run.directory),
        ("Branch", run.branch),
    ]
    return aligned([row for row in rows if row[1]])


def _answers(run: Run) -> list[str]:
    rows = [
        (one.node_id, one.decision, one.by, local_time(one.at), one_line(one.comment, 200))
        for one in run.answers
    ]
    return ["Answers", *(f"  {line}" for line in aligned(rows))] if rows else []


def local_time(time: Timestamp) -> str:
    return time.ToDatetime(UTC).astimezone().strftime("%b %d %H:%M")


def _way_on(view: RunView) -> list[str]:
    run = view.run
    if is_active(run) and view.executed:
        return still_running(run)
    if view.status == "paused" and run.HasField("gate"):
        answers = (f"  {_answer(run, decision)}" for decision in run.gate.decisions)
        return [f"{run.gate.node_id} asks:", run.gate.message, "", "Answer with one of:", *answers]
    lines = [f"Cause: {run.error}"] if run.error else []
    if view.status in ("failed", "paused") and view.executed:
        lines.append(f"Resume with: {_command('resume', run)}{_higher_limits(view)}")
    return lines


def _higher_limits(view: RunView) -> str:
    """Under the limit that stopped it, a run would stop again. This allows as much again."""
    if not any(node.record.stop_reason == STOP_REASON_BUDGET for node in view.nodes.values()):
        return ""
    budget, usage, options = view.run.budget, view.usage, ""
    if budget.max_cost_usd:
        spent, limit = figures.cost_of(usage) or Decimal(), Decimal(budget.max_cost_usd)
        if spent >= limit > 0:
            options += f" --max-cost {(spent // limit + 1) * limit:f}"
    tokens = usage.input_tokens + usage.output_tokens
    if tokens >= budget.max_tokens > 0:
        options += f" --max-tokens {(tokens // budget.max_tokens + 1) * budget.max_tokens}"
    return options


def _answer(run: Run, decision: str) -> str:
    gate = ("--gate", run.gate.gate_id) if run.gate.gate_id else ()
    if decision in ("approve", "reject"):
        return _command(decision, run, *gate)
    return _command("decide", run, one_line(decision), *gate)


def _command(name: str, run: Run, *arguments: str) -> str:
    words = ["runtally", name, run.run_id, *arguments]
    if url := click.get_current_context().params.get("db"):
        words += ["--db", "THE_SAME_URL" if _HAS_PASSWORD.search(url) else url]
    return shlex.join(words)
