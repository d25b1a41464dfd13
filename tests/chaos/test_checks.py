"""Each check fails when the books of a real run are spoilt behind the services' backs."""

from copy import deepcopy

import pytest

from runtally_api.accounting.v1.accounting_pb2 import RecordEventsRequest
from runtally_api.accounting.v1.events_pb2 import Event
from runtally_api.accounting.v1.usage_pb2 import Totals
from tests.chaos import checks
from tests.chaos.cluster import open_cluster
from tests.chaos.evidence import Note, gather
from tests.chaos.workload import CONTINUED_NODE, CONTINUED_RESPONSES, SCRIPTS


def _drop_an_event(run):
    run.ledger_events.pop(2)


def _count_more(run):
    run.ledger_usage.own_usage.input_tokens += 1


def _repeat(what):
    def spoil(run):
        note = next(note for note in run.notes if note.what == what)
        run.notes.append(note._replace(at=run.writes[-1].at))

    return spoil


def _note(what, *nodes):
    return lambda run: run.notes.extend(Note(what, (node, ""), 0.0) for node in nodes)


def _end_with(**changes):
    def spoil(run):
        run.writes[-1] = run.writes[-1]._replace(**changes)

    return spoil


def _end_twice(run):
    run.writes.append(run.writes[-1])


def _misprice(run):
    run.writes[-1].usage.cost_usd = "1"


SPOILERS = {
    checks.no_stored_event_is_lost: [_drop_an_event],
    checks.each_stored_report_counts_once: [_count_more],
    checks.no_line_of_a_usage_file_is_lost: [_repeat("filed")],
    checks.no_completed_node_runs_again: [_repeat("began")],
    checks.no_node_runs_again_unasked: [_repeat("began")],
    checks.an_interruption_costs_at_most_one_response: [
        _note("spent", *[CONTINUED_NODE] * (CONTINUED_RESPONSES + 1))
    ],
    checks.no_wait_ends_early: [_note("began", "before", "after")],
    checks.no_former_holder_writes_an_outcome: [_end_with(writer="another")],
    checks.every_run_ends_with_one_terminal_write: [_end_twice, _end_with(status="paused")],
    checks.no_fault_fails_a_run: [_end_with(status="failed")],
    checks.complete_totals_equal_the_bill: [_repeat("spent"), _misprice],
    checks.lower_bounds_stay_below_the_bill: [_end_with(usage=Totals(input_tokens=10**6))],
    checks.undisturbed_totals_are_complete: [_end_with(usage=Totals(complete=False))],
}


@pytest.fixture
def cluster(tmp_path, postgres_url, forks):
    with open_cluster(tmp_path, postgres_url, executors=1, forks=forks) as cluster:
        yield cluster


def test_each_check_can_fail(cluster):
    (executor,) = cluster.executors
    executor.settled(executor.submit(SCRIPTS))
    (run,) = gather(cluster)
    assert checks.violations([run]) == {}
    for check in checks.CHECKS:
        for spoil in SPOILERS[check]:
            spoil(spoilt := deepcopy(run))
            assert list(check(spoilt)), check.__name__

    assert checks.stray_runs([run], [run.id]) == []
    assert checks.stray_runs([run], []) and checks.stray_runs([run], [run.id, run.id])
    assert checks.spend_differences([run], run.ledger_usage.usage) == []
    assert checks.spend_differences([run], Totals())
    assert checks.tracebacks(["Traceback (most recent call last):"])

    # The triggers see what a former holder would do if nothing fenced it.
    executor.kill()
    late = Event(run_id=run.id, invocation=1, sequence=99, node_id="a", node_completed={})
    batch = RecordEventsRequest(events=[late]).SerializeToString()
    cluster.sql("INSERT INTO executor_outbox VALUES (%s, 1, 99, 0, %s)", run.id, batch)
    cluster.sql("UPDATE executor_runs SET status = 'completed'")
    assert checks.violations(gather(cluster)).keys() == {
        "no_stored_event_is_lost",
        "no_completed_node_runs_again",
        "no_former_holder_writes_an_outcome",
        "every_run_ends_with_one_terminal_write",
    }
