"""What must hold of every run, whatever the faults. Each check yields what it finds wrong."""

from collections import Counter
from decimal import Decimal

from runtally_api.accounting.v1.events_pb2 import STOP_REASON_SHUTDOWN
from tests.chaos.workload import (
    CONTINUED_NODE,
    CONTINUED_RESPONSES,
    PLANNED_FAILURE,
    RERUN_WORKFLOW,
    RETRIED_NODE,
    WAIT_SECONDS,
)

_FINAL = ("completed", "cancelled")


def no_stored_event_is_lost(run):
    in_ledger = {(event.invocation, event.sequence): event for event in run.ledger_events}
    for event, _ in run.stored:
        if in_ledger.get((event.invocation, event.sequence)) != event:
            yield f"accounting lacks {_name(event)}"


def each_stored_report_counts_once(run):
    reports = _reports(run).values()
    stored = tuple(sum(report[leg] for report in reports) for leg in (0, 1))
    if (counted := _tokens(run.ledger_usage.own_usage)) != stored:
        yield f"its reports add up to {stored}, and accounting counts {counted}"


def no_line_of_a_usage_file_is_lost(run):
    reported = Counter((key[0], tokens) for key, tokens in _reports(run).items())
    filed = Counter((n.node, (n.input, n.output)) for n in run.notes if n.what == "filed")
    for node, tokens in filed - reported:
        yield f"{node} wrote {tokens} to its usage file, and that was never reported"


def no_completed_node_runs_again(run):
    completed_at = {}
    for event in run.events("node_completed"):
        if _node(event) in completed_at:
            yield f"{_node(event)} completed twice"
        completed_at.setdefault(_node(event), event.time.ToNanoseconds() / 1e9)
    for note in run.notes:
        if note.what == "began" and note.at > completed_at.get(note.node, note.at):
            yield f"{note.node} began after its completion was stored"


def no_node_runs_again_unasked(run):
    starts = run.root.events("invocation_started")
    resumes = sum(event.invocation_started.cause == "resume" for event in starts)
    for node, times in Counter(note.node for note in run.notes if note.what == "began").items():
        allowed = 1 + resumes + _calls_handed_over(run, node)
        if times > allowed and node[0] != RETRIED_NODE and run.workflow != RERUN_WORKFLOW:
            yield f"{node} began {times} times, with {resumes} resumes"


def an_interruption_costs_at_most_one_response(run):
    billed = sum(note.what == "spent" and note.node[0] == CONTINUED_NODE for note in run.notes)
    attempts = sum(event.node_id == CONTINUED_NODE for event in run.events("node_started"))
    if billed > CONTINUED_RESPONSES + max(attempts - 1, 0):
        yield f"a job of {CONTINUED_RESPONSES} responses was billed {billed} in {attempts} attempts"


def no_wait_ends_early(run):
    began = {note.node[0]: note.at for note in run.notes if note.what == "began"}
    if "after" in began and (waited := began["after"] - began["before"]) < WAIT_SECONDS:
        yield f"a wait of {WAIT_SECONDS} s ended after {waited:.2f} s"


def no_former_holder_writes_an_outcome(run):
    for event, held in run.stored:
        if not held and not event.HasField("usage_reported"):
            yield f"{_name(event)} was stored after its invocation had lost the run"
    holder = None
    for write in run.writes:
        if write.claims:
            holder = write.writer
        elif write.ends and write.writer != holder:
            yield f"{write.writer} wrote {write.status} while {holder} held the run"


def every_run_ends_with_one_terminal_write(run):
    last = run.writes[-1]
    if last.status != "completed" and not (last.status in _FINAL and run.root.asked_to_cancel):
        yield f"it is {last.status}: {last.error}"
    if (finals := sum(write.status in _FINAL for write in run.writes)) > 1:
        yield f"it has {finals} terminal writes"
    for invocation, times in Counter(w.invocation for w in run.writes if w.ends).items():
        if times > 1:
            yield f"invocation {invocation} ended {times} times"


def no_fault_fails_a_run(run):
    for write in run.writes:
        if write.status == "failed" and PLANNED_FAILURE not in write.error:
            yield f"it failed: {write.error}"


def complete_totals_equal_the_bill(run):
    for name, totals, bill in _totals_and_bills(run):
        if totals.complete and _tokens(totals) != bill:
            yield f"{name} is {_tokens(totals)} and complete, but the bill is {bill}"
        if totals.cost_complete and Decimal(totals.cost_usd) != _cost(bill):
            yield f"{name} costs {totals.cost_usd}, but the bill is {_cost(bill)}"


def lower_bounds_stay_below_the_bill(run):
    for name, totals, bill in _totals_and_bills(run):
        if not totals.complete and (
            totals.input_tokens > bill[0] or totals.output_tokens > bill[1]
        ):
            yield f"{name} is at least {_tokens(totals)}, but the bill is {bill}"


def undisturbed_totals_are_complete(run):
    """Without this, calling every total a lower bound would pass."""
    last = run.writes[-1]
    if last.status == "completed" and not last.usage.complete and not _was_disturbed(run):
        yield "no call was stopped or left in flight, yet its total is a lower bound"


CHECKS = [
    no_stored_event_is_lost,
    each_stored_report_counts_once,
    no_line_of_a_usage_file_is_lost,
    no_completed_node_runs_again,
    no_node_runs_again_unasked,
    an_interruption_costs_at_most_one_response,
    no_wait_ends_early,
    no_former_holder_writes_an_outcome,
    every_run_ends_with_one_terminal_write,
    no_fault_fails_a_run,
    complete_totals_equal_the_bill,
    lower_bounds_stay_below_the_bill,
    undisturbed_totals_are_complete,
]


def violations(runs):
    """By the name of the check, for those that found any."""
    found = {
        check.__name__: [f"{run.workflow} {run.id}: {text}" for run in runs for text in check(run)]
        for check in CHECKS
    }
    return {name: texts for name, texts in found.items() if texts}


def stray_runs(runs, started):
    """`started` holds the id that each StartRun, however often it was sent, answered with."""
    made, answered = Counter(run.id for run in runs if not run.parent), Counter(started)
    return [f"run {run_id}" for run_id in (made - answered) + (answered - made)]


def spend_differences(runs, spend):
    totals = [_tokens(run.ledger_usage.usage) for run in runs if not run.parent]
    summed = tuple(map(sum, zip(*totals, strict=True)))
    return [] if _tokens(spend) == summed else [f"spend is {_tokens(spend)}, not {summed}"]


def tracebacks(logs):
    return [line for log in logs for line in log.splitlines() if "Traceback" in line]


def bill_of(runs, until=float("inf")):
    spent = [note for run in runs for note in run.notes if note.what == "spent" and note.at < until]
    return sum(note.input for note in spent), sum(note.output for note in spent)


def _totals_and_bills(run):
    """Each total that was ever stored, with the bill of that moment, and the total now."""
    for write in run.writes:
        if write.ends:
            until = float("inf") if write.status in _FINAL else write.at
            yield f"the total stored as {write.status}", write.usage, bill_of(run.tree, until)
    yield "accounting's total", run.ledger_usage.usage, bill_of(run.tree)


def _reports(run):
    """The furthest figures of each response, by node, invocation, attempt and response."""
    furthest = {}
    for event, _ in run.stored:
        invocation = event.usage_reported.attempt_invocation or event.invocation
        for usage in getattr(getattr(event, event.WhichOneof("payload")), "responses", ()):
            key = (_node(event), invocation, event.attempt, usage.response_id)
            furthest[key] = max(_tokens(usage), furthest.get(key, (0, 0)))
    return furthest


def _calls_handed_over(run, node):
    """A model call that a shutdown stopped in good order goes on unasked."""
    if not any(_node(e) == node and e.node_started.provider for e in run.events("node_started")):
        return 0
    stops = [event.node_stopped for event in run.events("node_stopped") if _node(event) == node]
    return sum(stop.reason == STOP_REASON_SHUTDOWN for stop in stops)


def _was_disturbed(run):
    def attempts(payload):
        events = [(each.id, event) for each in run.tree for event in each.events(payload)]
        return {
            (run_id, _node(event), event.invocation, event.attempt)
            for run_id, event in events
            if not event.node_started.spends_nothing
        }

    return attempts("node_started") - attempts("node_completed") - attempts("node_failed")


def _cost(tokens):
    return Decimal(3 * tokens[0] + 15 * tokens[1]) / 10**6


def _tokens(usage):
    return int(usage.input_tokens), int(usage.output_tokens)


def _node(event):
    return event.node_id, event.iteration


def _name(event):
    return f"event {event.invocation}.{event.sequence} ({event.WhichOneof('payload')})"
