from pathlib import Path

import pytest
from msgspec.structs import replace

from executor_service.graph.joins import Verdict
from executor_service.graph.outcomes import (
    NOT_STARTED,
    Cancelled,
    Gate,
    Paused,
    PauseKind,
    Stopped,
    StopReason,
)
from executor_service.lifecycle.happenings import (
    Answered,
    CancelAsked,
    Claimed,
    Effect,
    Finished,
    HolderLost,
    Resumed,
    Woken,
)
from executor_service.lifecycle.run import Request, Run, Status
from executor_service.lifecycle.table import advance, diagram, is_due
from service_kit.errors import FailedPrecondition

NEW = Run(
    id="r",
    root_id="r",
    workflow="w",
    files_digest="",
    request=Request("w"),
    created_at=1,
    updated_at=1,
)
RESUME = Resumed(NEW.request, "")
UNCERTAIN = Paused("in flight", PauseKind.UNCERTAIN)
WAITING = Paused("waits", PauseKind.WAIT, until=50)
SHUTDOWN = Stopped(StopReason.SHUTDOWN, "interrupted")


def asking(gate_id):
    return Paused("asks", PauseKind.GATE, Gate("r", "gate", "", "?", ("approve",), gate_id))


def answer(gate_id="", trusts_order=False):
    return Answered(gate_id, "approve", "fine", "ada", trusts_order)


def after(*happenings, run=NEW, now=10):
    """A pending run is claimed before it finishes."""
    for happening in happenings:
        if isinstance(happening, Finished) and run.status is Status.PENDING:
            run, _ = advance(run, Claimed("one", run.invocation + 1), now)
        run, _ = advance(run, happening, now)
    return run


@pytest.mark.parametrize(
    ("finished", "status", "pause", "wake_at"),
    [
        (Finished(Verdict(None)), "completed", None, None),
        (Finished(Verdict(None), SHUTDOWN, hand_over=True), "completed", None, None),
        (Finished(Verdict("a node failed")), "failed", None, None),
        (Finished(Verdict("a node failed"), hold=UNCERTAIN), "paused", "uncertain", None),
        (Finished(Cancelled("rejected")), "cancelled", None, None),
        (Finished(NOT_STARTED, Stopped(StopReason.BUDGET, "spent")), "failed", None, None),
        (Finished(NOT_STARTED, Stopped(StopReason.CANCELLED, "")), "cancelled", None, None),
        (Finished(NOT_STARTED, hand_over=True), "pending", None, None),
        (Finished(asking("g")), "paused", "gate", None),
        (Finished(asking("g"), hold=NOT_STARTED), "paused", "gate", None),
        (Finished(asking("g"), hold=UNCERTAIN), "paused", "uncertain", None),
        (Finished(WAITING), "paused", "wait", 50),
        (Finished(WAITING, SHUTDOWN), "paused", "interrupted", None),
        (Finished(WAITING, hold=UNCERTAIN), "paused", "uncertain", None),
    ],
)
def test_how_an_invocation_leaves_its_run(finished, status, pause, wake_at):
    run = after(finished)
    assert (run.status, run.ending.pause, run.wake_at, run.holder) == (status, pause, wake_at, None)


def test_totals_are_stored_with_every_ending_but_a_hand_over():
    running = after(Claimed("one", 1))
    assert Effect.FETCH_TOTALS in advance(running, Finished(WAITING), 10)[1]
    assert advance(running, Finished(NOT_STARTED, hand_over=True), 10)[1] == (Effect.RECORD_END,)


@pytest.mark.parametrize("ending", [Verdict(None), Cancelled("no")])
@pytest.mark.parametrize(
    "happening", [RESUME, answer(), Woken(), CancelAsked(True), HolderLost(), Claimed("two", 2)]
)
def test_nothing_happens_to_a_run_that_is_over(ending, happening):
    with pytest.raises(FailedPrecondition):
        after(Finished(ending), happening)


def test_a_running_run_is_resumed_only_once_its_holder_is_gone():
    with pytest.raises(FailedPrecondition, match="only a failed or paused run"):
        after(Claimed("one", 1), RESUME)
    assert after(Claimed("one", 1), Resumed(NEW.request, "", None, True)).status == "pending"


def test_a_run_is_due_only_at_its_time_or_on_a_signal():
    waiting = after(Finished(WAITING))
    assert is_due(waiting, 50) and not is_due(waiting, 49)
    assert is_due(replace(waiting, signalled_at=20), 21)


def test_a_run_that_was_found_due_wakes_even_if_the_clock_has_been_set_back():
    assert after(Woken(), run=after(Finished(WAITING)), now=47).status == "pending"


def test_a_run_that_waits_for_a_person_is_not_woken():
    with pytest.raises(FailedPrecondition, match="does not go on by itself"):
        after(Finished(WAITING, hold=UNCERTAIN), Woken(), now=50)


def test_from_the_second_question_on_an_answer_must_name_it():
    same_again = after(Finished(asking("one")), RESUME, Finished(asking("one")))
    second = after(answer(), Finished(asking("two")), run=same_again)
    for refused in (answer(), answer("one"), answer("one", trusts_order=True)):
        with pytest.raises(FailedPrecondition, match="--gate two"):
            after(refused, run=second)
    for taken in (answer("two"), answer(trusts_order=True)):
        assert [past.gate_id for past in after(taken, run=second).answers] == ["one", "two"]


def test_a_resume_holds_for_an_invocation_that_skips_numbers():
    run = after(Finished(Verdict("failed")), RESUME, Claimed("one", 5))
    assert (run.invocation, run.resume_state.recovery.resumed_in) == (5, 5)


def test_only_a_change_of_status_moves_updated_at():
    assert after(CancelAsked(), run=after(Claimed("one", 1)), now=99).updated_at == 10


def test_the_diagram_in_the_docs_is_the_tables():
    assert diagram() in (Path(__file__).parents[3] / "docs/architecture.md").read_text(), diagram()
