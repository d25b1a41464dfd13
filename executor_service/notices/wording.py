"""What a notice says, and its id. Two notices with one id are the same news, which is sent once."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

from msgspec import Struct

from executor_service.delivery.events import brief
from executor_service.graph.fingerprints import short_hash
from executor_service.graph.outcomes import Gate, PauseKind
from executor_service.graph.targets import NoticeEvent
from executor_service.lifecycle.run import Run, Status
from runtally_api.accounting.v1.budgets_pb2 import BudgetStatus
from runtally_api.accounting.v1.usage_pb2 import Totals
from runtally_api.executor.v1.executor_pb2 import RunMetadata

BUDGET_MARKS = (80, 100)
# A wait that is shorter than this is announced only the first time that it comes round.
SHORT_WAIT_SECONDS = 3600
_TEXT_CHARACTERS = 16_000
_MESSAGE_CHARACTERS = 300
_EVENTS_NAMED = 5
_EVENTS: dict[Status, NoticeEvent] = {
    Status.PAUSED: "paused",
    Status.FAILED: "failed",
    Status.COMPLETED: "completed",
}


class Notice(Struct, kw_only=True):
    id: str
    event: NoticeEvent
    run_id: str
    workflow: str
    project: str
    message: str
    at: str
    # The same facts for a person to read.
    title: str
    text: str
    cost_usd: str | None
    # If false, the cost is a lower bound.
    cost_complete: bool
    # What a person can type next.
    commands: Sequence[str] = ()
    error: str | None = None
    pause: dict[str, object] | None = None
    gate: dict[str, object] | None = None
    budget: dict[str, object] | None = None


def event_of(run: Run) -> NoticeEvent:
    return _EVENTS[run.status]


def of_run(run: Run, options: Sequence[str]) -> Notice:
    """For a run that has just paused or ended. `options` go at the end of each command."""
    ending, event = run.ending, event_of(run)
    usage = RunMetadata.FromString(run.totals or b"").usage
    news = "asks a question" if ending.gate else f"has {event}"
    title = f"{run.workflow} {news} (run {run.id[:8]})"
    notice = _notice(run, event, short_hash(run.id, *_occasion(run)), title, usage, run.updated_at)
    notice.commands = [shlex.join(["runtally", *words, *options]) for words in _next_steps(run)]
    lines = [notice.message, f"Cost so far: {_cost(usage)}"]
    until = _time(run.wake_at) if run.wake_at else None
    if ending.pause:
        notice.pause = {"reason": ending.pause, "until": until}
    # Chat services cut off a long text, so the commands come before what a model wrote.
    if gate := ending.gate:
        question, reply = brief(gate.message, _TEXT_CHARACTERS), brief(gate.reply, _TEXT_CHARACTERS)
        notice.gate = {
            "id": gate.id,
            "node": gate.node_id,
            "message": question,
            "reply": reply,
            "decisions": gate.decisions,
        }
        lines += [f"Answer by {_time(gate.deadline)} with:" if gate.deadline else "Answer with:"]
        lines += [*notice.commands, f"\n{gate.node_id} asks:", question]
        lines += [reply and f"\nIt is about this reply:\n{reply}"]
    else:
        notice.error = brief(ending.error) or None
        lines += [(until and f"It is due to go on at {until}.") or "", *notice.commands]
        lines += [f"\nCause: {notice.error}" if notice.error else ""]
    notice.text = "\n".join(filter(None, lines))
    return notice


def of_budget(run: Run, status: BudgetStatus, asked_at: float, now: float) -> list[Notice]:
    """One for each mark that the budget has passed, if it covers this run."""
    budget, spent, limit = status.budget, status.spent, status.budget.limit
    if run.request.labels.get(budget.label_key) != budget.label_value:
        return []
    form = "%Y-%m-%d" if budget.period == "day" else "%Y-%m"
    zone = ZoneInfo(budget.time_zone or "UTC")
    periods = {datetime.fromtimestamp(time, zone).strftime(form) for time in (asked_at, now)}
    if len(periods) > 1:
        # The figures may be those of either.
        return []
    (period,) = periods
    label, tokens = f"{budget.label_key}={budget.label_value}", _tokens(spent)
    used: dict[str, tuple[Decimal | int, Decimal | int]] = {}
    if limit.HasField("max_cost_usd"):
        amounts = Decimal(spent.cost_usd or 0), Decimal(limit.max_cost_usd)
        used[f"{_cost(spent)} of ${limit.max_cost_usd}"] = amounts
    if limit.HasField("max_tokens"):
        at_least = "" if spent.complete else "at least "
        used[f"{at_least}{tokens:,} of {limit.max_tokens:,} tokens"] = tokens, limit.max_tokens
    notices = []
    for mark in BUDGET_MARKS:
        if any(amount * 100 >= most * mark for amount, most in used.values()):
            title = f"The budget of {label} for {period} has reached {mark}%"
            notice = _notice(run, "budget", short_hash(label, period, str(mark)), title, spent, now)
            notice.text = f"Spent: {', and '.join(used)}"
            notice.budget = {
                "label": label,
                "period": period,
                "percent": mark,
                "tokens": tokens,
                "max_cost_usd": limit.max_cost_usd or None,
                "max_tokens": limit.max_tokens if limit.HasField("max_tokens") else None,
            }
            notices.append(notice)
    return notices


def _occasion(run: Run) -> tuple[str, ...]:
    ending = run.ending
    if ending.gate:
        return ("gate", ending.gate.id, str(len(run.answers)))
    if run.wake_at is None:
        return (run.status, str(run.invocation))
    # A provider words each refusal differently, while a wait's reason only names its node.
    subject = ending.error if ending.pause is PauseKind.WAIT else "provider"
    if run.wake_at - run.updated_at < SHORT_WAIT_SECONDS:
        return (subject, str(run.resume_state.resumes))
    return (subject, _time(run.wake_at))


def _next_steps(run: Run) -> list[list[str]]:
    if gate := run.ending.gate:
        return [_answer(run, gate, decision) for decision in gate.decisions]
    needs_a_person = run.status is not Status.COMPLETED and run.wake_at is None
    signals = [["signal", run.id, event] for event in run.ending.events[:_EVENTS_NAMED]]
    return signals or [["resume" if needs_a_person else "show", run.id]]


def _answer(run: Run, gate: Gate, decision: str) -> list[str]:
    has_own_command = decision in ("approve", "reject")
    words = [decision, run.id] if has_own_command else ["decide", run.id, decision]
    return [*words, "--gate", gate.id]


def _notice(
    run: Run, event: NoticeEvent, notice_id: str, title: str, usage: Totals, at: float
) -> Notice:
    return Notice(
        id=notice_id,
        event=event,
        run_id=run.id,
        workflow=run.workflow,
        project=brief(run.project),
        message=brief(run.request.message, _MESSAGE_CHARACTERS),
        at=_time(at),
        title=" ".join(brief(title).split()),
        text="",
        cost_usd=usage.cost_usd or None,
        cost_complete=usage.cost_complete,
    )


def _cost(usage: Totals) -> str:
    if not usage.cost_usd:
        return "$0" if usage.cost_complete else "unknown"
    return f"{'' if usage.cost_complete else 'at least '}${usage.cost_usd}"


def _tokens(usage: Totals) -> int:
    return usage.input_tokens + usage.output_tokens


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
