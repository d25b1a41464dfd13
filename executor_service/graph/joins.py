"""What the outcomes of several nodes add up to: for a trigger rule, and for a run."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from executor_service.graph.model import Node, TriggerRule, Workflow
from executor_service.graph.outcomes import (
    NOT_STARTED,
    Cancelled,
    Completed,
    Ended,
    Paused,
    PauseKind,
    Skipped,
    Stopped,
    StopReason,
    failure_of,
)

_FAILURES_NAMED = 5


class Verdict(msgspec.Struct, frozen=True):
    """How a run stands once all its nodes have ended."""

    failure: str | None
    # "succeeded" or "failed", if the workflow has an `outcome_field`.
    outcome: str = ""
    result_node: str = ""
    result: Completed = msgspec.field(default_factory=lambda: Completed(""))


def is_triggered(rule: TriggerRule, needs: Sequence[str], outcomes: Mapping[str, Ended]) -> bool:
    if not needs or rule is TriggerRule.ALL_DONE:
        return True
    completed = sum(isinstance(outcomes[name], Completed) for name in needs)
    if rule is TriggerRule.ALL_SUCCESS:
        return completed == len(needs)
    if rule is TriggerRule.ONE_SUCCESS:
        return completed > 0
    return completed > 0 and all(failure_of(outcomes[name]) is None for name in needs)


def as_others_see_it(node: Node, outcome: Ended) -> Ended:
    if not (isinstance(outcome, Stopped) and getattr(node.action, "skips_on_timeout", False)):
        return outcome
    timed_out = outcome.reason in (StopReason.TIMEOUT, StopReason.IDLE_TIMEOUT)
    return Skipped(outcome.detail) if timed_out else outcome


def _run_failure(outcomes: Mapping[str, Ended]) -> str | None:
    """Why the run failed. It completes only if no node failed and at least one completed."""
    failures = [
        f"node {name} failed: {error}"
        for name, outcome in outcomes.items()
        if (error := failure_of(outcome)) is not None
    ]
    if len(failures) > _FAILURES_NAMED:
        failures[_FAILURES_NAMED:] = [f"and {len(failures) - _FAILURES_NAMED} more nodes failed"]
    if failures:
        return "\n".join(failures)
    if not any(isinstance(outcome, Completed) for outcome in outcomes.values()):
        return "no node completed: all were skipped"
    return None


def first_result(names: Sequence[str], outcomes: Mapping[str, Ended]) -> tuple[str, Completed]:
    """The first of these nodes that completed with some text, and what it gave."""
    for name in names:
        outcome = outcomes.get(name)
        if isinstance(outcome, Completed) and outcome.output.strip():
            return name, outcome
    return "", Completed("")


def verdict_of(workflow: Workflow, outcomes: Mapping[str, Ended], missing_evidence: str) -> Verdict:
    failure = _run_failure(outcomes)
    if missing_evidence and not failure:
        failure = f"evidence is required, but there is no {missing_evidence}"
    node_id, result = first_result(workflow.result_nodes, outcomes)
    outcome = _stated_outcome(result.output, workflow.outcome_field)
    return Verdict(failure, outcome, node_id, result)


def _stated_outcome(output: str, field: str) -> str:
    """Empty unless the field is a boolean. A sub-run's result has been checked by no schema."""
    try:
        stated = msgspec.json.decode(output, type=dict).get(field) if field else None
    except (ValueError, RecursionError):
        return ""
    return "succeeded" if stated is True else "failed" if stated is False else ""


def most_urgent(unfinished: Sequence[Paused | Cancelled]) -> Paused | Cancelled:
    """What a graph hands up when several of its nodes have not ended."""
    pauses = [each for each in unfinished if isinstance(each, Paused)]
    if len(pauses) < len(unfinished):
        return next(each for each in unfinished if isinstance(each, Cancelled))
    first = min(pauses, key=lambda pause: (list(PauseKind).index(pause.kind), pause == NOT_STARTED))
    until = min((pause.until for pause in pauses if pause.until), default=None)
    events = {event for pause in pauses for event in pause.events}
    return replace(first, until=until, events=tuple(sorted(events)))
