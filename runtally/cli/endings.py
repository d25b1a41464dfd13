"""Prints how a run stands: its result or its cause, its totals, and the command to give next."""

import re
import shlex
import time
from decimal import Decimal
from itertools import islice

import click

from runtally.cli.output import emit, emit_json
from runtally.client import AsyncClient, is_active
from runtally.client.waiting import Claim, Waiter
from runtally.reports import figures
from runtally.reports.changes import branch_in_words, changes_in_words
from runtally.reports.gather import gather_events, gather_results, gather_run
from runtally.reports.plain_text import aligned, one_line, printable
from runtally.reports.run_json import run_json
from runtally.reports.run_times import local_time, seconds, seconds_by_node, seconds_taken
from runtally.reports.run_view import RunView, fork_origin, short_id, starting_point
from runtally.reports.summary import run_summary
from runtally_api.accounting.v1.events_pb2 import STOP_REASON_BUDGET
from runtally_api.executor.v1.executor_pb2 import Changes, Gate, Run

_LONGEST_RESULT = 6000
_EVENTS_SHOWN = 5
_TO_THE_SECOND = "%b %d %H:%M:%S"
_HAS_PASSWORD = re.compile(r"://[^/]*:.*@|password", re.IGNORECASE)


async def print_run(
    client: AsyncClient, run_id: str, as_json: bool, *, durations: bool = False
) -> None:
    """The nodes' `durations` take a read of all the run's events."""
    executor = client.services.optional_executor
    view = await gather_run(executor, client.accounting, run_id, large_outputs=as_json)
    if as_json:
        emit_json(run_json(view))
        return
    await gather_results(executor, client.accounting, view)
    is_seen_to = not client.embedded or Waiter(client, view.run.run_id, Claim.WATCHER).has_company()
    if durations:
        events = await gather_events(client.accounting, view.run.run_id)
        view.seconds_by_node = seconds_by_node(events)
    emit(printable(describe(view, is_seen_to)))


def describe(view: RunView, is_seen_to: bool) -> str:
    """`is_seen_to` says that a server or another process will wake the run when it is due."""
    run = view.run
    sections = [
        _result(run, view.result),
        [run_summary(view)],
        _facts(run, view.changes),
        _answers(run),
        _way_on(view, is_seen_to),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def still_running(run: Run) -> list[str]:
    return [
        "The run goes on.",
        f"Watch it:   {_command('watch', run)}",
        f"Cancel it:  {_command('cancel', run)}",
    ]


def waiting_lines(run: Run) -> list[str]:
    left = figures.duration(max(0.0, seconds(run.pause.until) - time.time()))
    until = local_time(run.pause.until, _TO_THE_SECOND)
    return [
        f"Waiting until {until} ({left}): {one_line(run.error, 300)}",
        *_how_to_signal(run),
        "Ctrl-C leaves the run paused.",
    ]


def question_lines(gate: Gate) -> list[str]:
    lines = [gate.reply, ""] if gate.reply else []
    lines += [f"{gate.node_id} asks:", gate.message]
    if gate.HasField("deadline"):
        lines.append(f"It fails unless answered by {local_time(gate.deadline, _TO_THE_SECOND)}.")
    return lines


def takes_only_text(gate: Gate) -> bool:
    return list(gate.decisions) == ["approve"] and not gate.several


def _how_to_signal(run: Run) -> list[str]:
    commands = (_command("signal", run, one_line(event)) for event in run.pause.events)
    return [f"Send the event with: {command}" for command in islice(commands, _EVENTS_SHOWN)]


def _result(run: Run, result: str) -> list[str]:
    if len(result) > _LONGEST_RESULT:
        return [f"{result[:_LONGEST_RESULT]}…", f"All of it: {_command('output', run)}"]
    return [result.rstrip()] if result.strip() else []


def _facts(run: Run, changes: Changes | None) -> list[str]:
    directory = "Worktree" if run.branch else "Directory"
    until = f", until {local_time(run.pause.until)}" if run.pause.HasField("until") else ""
    rows = [
        ("Message", one_line(run.message, 80)),
        ("Outcome", run.outcome),
        ("Started", local_time(run.created_at)),
        ("Duration", figures.duration(seconds_taken(run, time.time()))),
        ("Pause", run.pause.reason + until),
        ("Started by", run.owner),
        ("Project", "" if run.project == run.directory else run.project),
        ("Started from", starting_point(run)),
        (directory, run.directory),
        ("Forked from", fork_origin(run)),
        ("Branch", f"{run.branch}: {branch_in_words(changes)}" if changes else run.branch),
        ("Changes", _changes(run, changes) if changes and changes.changed_files else ""),
        ("Artifacts", run.artifacts_directory),
    ]
    return aligned([row for row in rows if row[1]])


def _changes(run: Run, changes: Changes) -> str:
    return f"{changes_in_words(changes)}. See them: {_command('diff', run)}"


def _answers(run: Run) -> list[str]:
    rows = [
        (one.node_id, one.decision, one.by, local_time(one.at), one_line(one.comment, 200))
        for one in run.answers
    ]
    return ["Answers", *(f"  {line}" for line in aligned(rows))] if rows else []


def _way_on(view: RunView, is_seen_to: bool) -> list[str]:
    run = view.run
    if is_active(run) and view.executed:
        return still_running(run)
    waking = _how_it_wakes(run, is_seen_to) if run.pause.HasField("until") else []
    if view.status == "paused" and run.HasField("gate"):
        waits_for_more = waking and run.pause.until != run.gate.deadline
        other_wait = [*_how_to_signal(run), *waking, ""] if waits_for_more else []
        return [*other_wait, *question_lines(run.gate), "", *_how_to_answer(run)]
    if waking:
        return [f"Cause: {run.error}", *_how_to_signal(run), *waking]
    lines = [f"Cause: {run.error}"] if run.error else []
    if view.status in ("failed", "paused") and view.executed:
        lines.append(f"Resume with: {_command('resume', run)}{_higher_limits(view)}")
    return lines


def _how_it_wakes(run: Run, is_seen_to: bool) -> list[str]:
    when = "now" if run.pause.due else f"at {local_time(run.pause.until, _TO_THE_SECOND)}"
    if is_seen_to:
        return [f"It goes on by itself {when}.", f"Watch it: {_command('watch', run)}"]
    return [
        f"It is due {when}, and nothing waits for it. `runtally resume --due` then goes on.",
        f"Or wait in the background: {_command('resume', run, '--detach')}",
        f"Or wait here: {_command('resume', run)}",
    ]


def _how_to_answer(run: Run) -> list[str]:
    gate = run.gate
    if takes_only_text(gate):
        return ["Answer with:", f"  {_answer(run, 'approve')} YOUR_ANSWER"]
    if gate.several:
        choices = f"Answer with one or more of {', '.join(gate.decisions)}, such as:"
        return [choices, f"  {_answer(run, ','.join(gate.decisions[:2]))}"]
    return ["Answer with one of:", *(f"  {_answer(run, one)}" for one in gate.decisions)]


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
    words = ["runtally", name, short_id(run.run_id), *arguments]
    if url := click.get_current_context().params.get("db"):
        words += ["--db", "THE_SAME_URL" if _HAS_PASSWORD.search(url) else url]
    return shlex.join(words)
