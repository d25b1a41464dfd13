"""Faults that runtally once had. Putting one back shows that the simulation can find its kind."""

from unittest.mock import patch

from msgspec.structs import replace

from accounting_service.rpc.servicer import Accounting
from executor_service.delivery.ledger import Ledger
from executor_service.graph import recovery
from executor_service.graph.outcomes import Completed
from executor_service.lifecycle import table
from executor_service.lifecycle.happenings import Answered
from runtally_api.accounting.v1.accounting_pb2 import FindLostEventsResponse


def _answers_go_to_any_question():
    """Two people approve "Deploy to staging?", and the second approves production."""
    answered = table._CHANGES[Answered]

    def without_id(run, answer, now):
        gate = run.ending.gate
        return answered(run, replace(answer, gate_id=gate.id) if gate else answer, now)

    return patch.dict(table._CHANGES, {Answered: without_id})


def _skips_hide_results():
    """A node that was skipped on one resume is paid for again on the next."""
    stored = recovery.Recorded.earlier

    def unless_completed(record):
        earlier = stored.__get__(record)
        return None if earlier and isinstance(earlier.outcome, Completed) else earlier

    return patch.object(recovery.Recorded, "earlier", property(unless_completed, stored.__set__))


def _sub_runs_ignore_new_inputs():
    """A sub-run that tested v1 goes on, and ships v2."""
    real = recovery.round_to_go_on

    def same_round(record, node, now):
        unfinished = record and not isinstance(record.outcome, Completed)
        return record.note if unfinished else real(record, node, now)

    return patch.object(recovery, "round_to_go_on", same_round)


def _invocation_numbers_are_reused():
    """With the executor's database restored, new events collide with stored ones."""

    async def next_in_own_database(_ledger, run):
        return run.invocation + 1

    return patch.object(Ledger, "next_invocation", next_in_own_database)


def _lost_events_go_unnoticed():
    """With accounting's database restored, `spend` is short and says that it is complete."""

    async def find_none(*_):
        return FindLostEventsResponse()

    return patch.object(Accounting, "FindLostEvents", find_none)


OLD_FAULTS = {
    "answers-go-to-any-question": _answers_go_to_any_question,
    "skips-hide-results": _skips_hide_results,
    "sub-runs-ignore-new-inputs": _sub_runs_ignore_new_inputs,
    "invocation-numbers-are-reused": _invocation_numbers_are_reused,
    "lost-events-go-unnoticed": _lost_events_go_unnoticed,
}
