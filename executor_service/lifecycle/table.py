"""Every change of a run's status: `TABLE` lists them, and `advance` makes them.

A run that should go on first becomes `pending`, whatever the reason, and only a claim makes it
`running`. An executor that has room takes both steps in one write.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from executor_service.graph.joins import Verdict
from executor_service.graph.outcomes import Cancelled, Paused, PauseKind, StopReason
from executor_service.lifecycle.happenings import (
    Answered,
    CancelAsked,
    Claimed,
    Effect,
    Entered,
    Finished,
    Happening,
    HolderLost,
    Resumed,
    Woken,
)
from executor_service.lifecycle.run import FINAL, Answer, Cause, Ending, PastAnswer, Run, Status
from service_kit.errors import FailedPrecondition, InvalidArgument

PENDING, RUNNING, PAUSED = Status.PENDING, Status.RUNNING, Status.PAUSED
COMPLETED, FAILED, CANCELLED = Status.COMPLETED, Status.FAILED, Status.CANCELLED

WAS_CANCELLED = "the run was cancelled"

# After these a run never goes on by itself, whatever else it waits for.
_FOR_A_PERSON = (PauseKind.UNCERTAIN, PauseKind.INTERRUPTED)
_CLOSE_BOOKS = (Effect.RECORD_END, Effect.FETCH_TOTALS)
_REPORT = (*_CLOSE_BOOKS, Effect.NOTIFY)


class Transition(NamedTuple):
    happening: type[Happening]
    before: tuple[Status, ...]
    after: Status
    effects: tuple[Effect, ...] = ()


TABLE = (
    Transition(Claimed, (PENDING,), RUNNING),
    Transition(Finished, (RUNNING,), COMPLETED, (Effect.CANCEL_SUB_RUNS, *_REPORT)),
    Transition(Finished, (RUNNING,), CANCELLED, (Effect.CANCEL_SUB_RUNS, *_CLOSE_BOOKS)),
    Transition(Finished, (RUNNING,), FAILED, (Effect.CLOSE_SUB_RUNS, *_REPORT)),
    Transition(Finished, (RUNNING,), PAUSED, (Effect.CLOSE_SUB_RUNS, *_REPORT)),
    Transition(Finished, (RUNNING,), PENDING, (Effect.RECORD_END,)),
    Transition(HolderLost, (RUNNING,), PENDING),
    Transition(Resumed, (PAUSED, FAILED, RUNNING), PENDING),
    Transition(Answered, (PAUSED,), PENDING),
    Transition(Woken, (PAUSED,), PENDING),
    Transition(CancelAsked, (RUNNING,), RUNNING, (Effect.STOP_NODES,)),
    Transition(CancelAsked, (PENDING, PAUSED, FAILED), PENDING, (Effect.DISPATCH_AT_ONCE,)),
    # A sub-run that has completed is entered again only if its workflow was edited.
    Transition(Entered, (PENDING, PAUSED, FAILED, COMPLETED), PENDING),
)

_ALLOWED = {(row.happening, status) for row in TABLE for status in row.before}
_EFFECTS = {(row.happening, was, row.after): row.effects for row in TABLE for was in row.before}
_REFUSALS: dict[type[Happening], str] = {
    Resumed: "run {id} is {status}; only a failed or paused run can be resumed",
    Answered: "run {id} is {status}, and not at a gate",
    CancelAsked: "run {id} has {status}",
}


def advance(run: Run, happening: Happening, now: float) -> tuple[Run, tuple[Effect, ...]]:
    """The run after `happening`, and what to do about it. Raises if it may not happen now."""
    kind = type(happening)
    if (kind, run.status) not in _ALLOWED:
        raise _refusal(run, kind)
    changed = _CHANGES[kind](run, happening, now)
    if changed.status is not run.status:
        changed = replace(changed, updated_at=now)
    return changed, _EFFECTS[kind, run.status, changed.status]


def conclusion(run: Run, finished: Finished) -> tuple[Status, Ending]:
    """The status in which an invocation leaves its run. The first rule that applies decides."""
    result, stop, hold = finished.result, finished.stop, finished.hold
    if hold and _hold_comes_first(hold, result):
        result = hold
    if isinstance(result, Verdict) and result.failure is None:
        node, structured = result.result_node, result.result.structured
        ending = Ending(outcome=result.outcome, result_node=node, result_structured=structured)
        return COMPLETED, ending
    if isinstance(result, Cancelled):
        return CANCELLED, Ending(result.reason)
    if run.cancel_requested or (stop and stop.reason is StopReason.CANCELLED):
        return CANCELLED, Ending(WAS_CANCELLED)
    if isinstance(result, Verdict):
        return FAILED, Ending(result.failure or "", outcome=result.outcome)
    if stop and stop.reason is not StopReason.SHUTDOWN:
        return FAILED, Ending(stop.detail)
    if finished.hand_over:
        return PENDING, Ending()
    if stop:
        return PAUSED, Ending(stop.detail, PauseKind.INTERRUPTED)
    return PAUSED, Ending(result.reason, result.kind, result.gate, result.events)


def diagram() -> str:
    """The table as a Mermaid state diagram."""
    arrows: dict[tuple[Status, Status], list[str]] = {}
    for row in TABLE:
        for before in row.before:
            arrows.setdefault((before, row.after), []).append(row.happening.__name__)
    lines = [f"{before} --> {after}: {', '.join(by)}" for (before, after), by in arrows.items()]
    return "\n    ".join(["stateDiagram-v2", f"[*] --> {PENDING}", *lines])


def _refusal(run: Run, kind: type[Happening]) -> FailedPrecondition:
    text = _REFUSALS.get(kind, "run {id} is {status}")
    if kind is Resumed and run.status in FINAL:
        text += f", but {run.command('fork', '--from NODE')} makes a new run of it"
    return FailedPrecondition(text.format(id=run.id, status=run.status))


def _hold_comes_first(hold: Paused, result: Verdict | Paused | Cancelled) -> bool:
    # Even over a verdict: had the run failed here, the resume that is meant to recover it would
    # pay for its stopped calls again.
    if isinstance(result, Paused):
        return hold.kind is PauseKind.UNCERTAIN or result.kind is PauseKind.INTERRUPTED
    return isinstance(result, Verdict)


def _pending(run: Run, queued_at: float, **state: Any) -> Run:
    return replace(
        run,
        status=PENDING,
        holder=None,
        ending=Ending(),
        resume_state=replace(run.resume_state, **state),
        queued_at=queued_at,
        wake_at=None,
    )


def _claimed(run: Run, claim: Claimed, now: float) -> Run:
    state, expected = run.resume_state, run.invocation + 1
    if claim.invocation != expected:
        # What was decided for the coming invocation holds for it under its real number.
        moved = [name for name, number in asdict(state.recovery).items() if number == expected]
        recovery = replace(state.recovery, **dict.fromkeys(moved, claim.invocation))
        state = replace(state, recovery=recovery)
    run = replace(run, resume_state=state, signalled_at=None)
    return replace(run, status=RUNNING, invocation=claim.invocation, holder=claim.holder)


def _finished(run: Run, finished: Finished, now: float) -> Run:
    status, ending = conclusion(run, finished)
    if status is PENDING:
        # It has had its turn in the queue already.
        return _pending(run, run.created_at, cause=Cause.TAKEOVER)
    if status is FAILED and run.parent_id:
        stopped, refusal = finished.stopped_with_parent, finished.refusal_from_above
        ending = replace(ending, stopped_with_parent=stopped, refusal_from_above=refusal)
    state = replace(run.resume_state, answer=None)
    if ending.gate and ending.gate.id != state.last_gate_id:
        state = replace(state, questions=state.questions + 1, last_gate_id=ending.gate.id)
    if isinstance(finished.result, Paused) and ending.pause not in (None, *_FOR_A_PERSON):
        run = replace(run, wake_at=finished.result.until)
    return replace(run, status=status, holder=None, resume_state=state, ending=ending)


def _holder_lost(run: Run, _: HolderLost, now: float) -> Run:
    return _pending(run, run.queued_at, cause=Cause.TAKEOVER)


def _resumed(run: Run, resumed: Resumed, now: float) -> Run:
    if run.parent_id:
        raise FailedPrecondition(f"run {run.id} is a sub-run; resume {run.root_id}")
    if run.status is RUNNING and not resumed.holder_is_gone:
        raise _refusal(run, Resumed)
    run = replace(run, request=resumed.request, files_digest=resumed.files_digest)
    if resumed.accepted_missing is not None:
        state = replace(run.resume_state, forced=True, accepted_missing=resumed.accepted_missing)
        run = replace(run, resume_state=state)
    return _tried_again(run, run.resume_state.resumes + 1, resumed.fresh, now)


def _tried_again(run: Run, resumes: int, fresh: bool, now: float) -> Run:
    coming, state = run.invocation + 1, run.resume_state
    recovery = replace(state.recovery, resumed_in=coming, refreshed_in=coming)
    if run.status is FAILED:
        recovery = replace(recovery, retried_in=coming)
    if fresh:
        recovery = replace(recovery, afresh_in=coming)
        run = replace(run, resume_state=replace(state, fresh_resume=resumes))
    run = replace(run, cancel_requested=False)
    return _pending(
        run, now, cause=Cause.RESUME, recovery=recovery, resumes=resumes, unmeasured_node=""
    )


def _answered(run: Run, answered: Answered, now: float) -> Run:
    gate = run.ending.gate
    if gate is None:
        raise _refusal(run, Answered)
    needs_id = run.resume_state.questions > 1 and not answered.trusts_order
    if answered.gate_id != gate.id and (answered.gate_id or needs_id):
        problem = "is for another question" if answered.gate_id else "does not name its question"
        raise FailedPrecondition(
            f"this answer {problem}; {run.command('show')} shows what {gate.node_id} asks now, "
            f"and `--gate {gate.id}` answers that"
        )
    if gate.deadline and now >= gate.deadline:
        raise FailedPrecondition(f"the time to answer {gate.node_id} has run out")
    chosen = answered.decision.split(",") if gate.several else [answered.decision]
    if len(set(chosen) & set(gate.decisions)) < len(chosen):
        raise InvalidArgument(
            f"the gate {gate.node_id} takes {', '.join(gate.decisions)}, "
            f"not {answered.decision[:80]!r}"
        )
    past = PastAnswer(gate.id, gate.node_id, answered.decision, answered.comment, answered.by, now)
    run = replace(run, answers=(*run.answers, past))
    return _after_answer(run, Answer(gate, answered.decision, answered.comment), now)


def _after_answer(run: Run, answer: Answer | None, now: float) -> Run:
    recovery = replace(run.resume_state.recovery, refreshed_in=run.invocation + 1)
    return _pending(run, now, cause=Cause.DECISION, recovery=recovery, answer=answer)


def is_due(run: Run, now: float) -> bool:
    return run.wake_at is not None and (run.wake_at <= now or run.signalled_at is not None)


def _woken(run: Run, _: Woken, now: float) -> Run:
    # The clock may have been set back since the run was found due. Its nodes then wait again.
    if run.parent_id or run.wake_at is None:
        raise FailedPrecondition(f"run {run.id} does not go on by itself")
    return _pending(run, now, cause=Cause.WAKE)


def _cancel_asked(run: Run, asked: CancelAsked, now: float) -> Run:
    if run.status is FAILED and not asked.abandon:
        raise FailedPrecondition(
            f"run {run.id} has failed; to give up resuming it, cancel it with --abandon"
        )
    run = replace(run, cancel_requested=True)
    return run if run.status is RUNNING else _pending(run, run.created_at, cause=Cause.CANCEL)


def _entered(child: Run, entered: Entered, now: float) -> Run:
    child = replace(child, request=entered.request, files_digest=entered.files_digest)
    if entered.top.resumes > child.resume_state.resumes:
        fresh = entered.top.fresh_resume > child.resume_state.resumes
        return _tried_again(child, entered.top.resumes, fresh, now)
    if entered.top.cause is Cause.DECISION:
        return _after_answer(child, None, now)
    return _pending(child, now, cause=Cause.WAKE if child.wake_at else Cause.TAKEOVER)


_CHANGES: dict[type[Happening], Callable[[Run, Any, float], Run]] = {
    Claimed: _claimed,
    Finished: _finished,
    HolderLost: _holder_lost,
    Resumed: _resumed,
    Answered: _answered,
    Woken: _woken,
    CancelAsked: _cancel_asked,
    Entered: _entered,
}
