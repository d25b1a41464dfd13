"""What the outcomes of several nodes add up to: for a trigger rule, and for a run."""

import json
from collections.abc import Mapping, Sequence

from executor_service.graph.model import TriggerRule, Workflow
from executor_service.graph.outcomes import Completed, Ended, failure_of

_FAILURES_NAMED = 5


def is_triggered(rule: TriggerRule, needs: Sequence[str], outcomes: Mapping[str, Ended]) -> bool:
    if not needs or rule is TriggerRule.ALL_DONE:
        return True
    completed = sum(isinstance(outcomes[name], Completed) for name in needs)
    if rule is TriggerRule.ALL_SUCCESS:
        return completed == len(needs)
    if rule is TriggerRule.ONE_SUCCESS:
        return completed > 0
    return completed > 0 and all(failure_of(outcomes[name]) is None for name in needs)


def run_failure(outcomes: Mapping[str, Ended]) -> str | None:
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


def declared_outcome(workflow: Workflow, result: Completed) -> str:
    """The verdict that the result gives in the workflow's `outcome_field`, if it has one."""
    if not (workflow.outcome_field and result.structured):
        return ""
    return "succeeded" if json.loads(result.output).get(workflow.outcome_field) else "failed"
