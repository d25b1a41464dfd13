"""A question to a person, asked from a body so that its answer is recorded."""

from collections.abc import Mapping
from typing import cast

import msgspec

from executor_service.expressions.templates import Template
from executor_service.graph.model import Control, Decision, Director, Graph, Question, Step
from executor_service.graph.outcomes import (
    Cancelled,
    Completed,
    Failed,
    Paused,
    failure_of,
)

APPROVE = "approve"
REJECT = "reject"
# The key in `Step.variables` under which a gate in a body is given the output that it asks about.
ASKED_ABOUT = "asked about"

# What a control node hands up as it is, instead of going on.
Halt = Failed | Paused | Cancelled


def ask(
    message: Template,
    decisions: tuple[str, ...] = (APPROVE, REJECT),
    timeout_ms: float | None = None,
) -> Control:
    """Completes with {"decision": ..., "text": ...}."""

    async def run(step: Step, director: Director) -> Completed | Paused | Failed:
        reply = cast("str | None", step.variables.get(ASKED_ABOUT))
        answer = director.ask(Question(message.render(step), decisions, False, reply, timeout_ms))
        if not isinstance(answer, Decision):
            return answer
        output = msgspec.json.encode({"decision": answer.decision, "text": answer.comment})
        return Completed(output.decode(), structured=True)

    return Control(run)


def decision_in(answer: Completed) -> Decision:
    fields = msgspec.json.decode(answer.output)
    return Decision(fields["decision"], fields["text"].strip())


def comment_or_default(decision: Decision) -> str:
    return decision.comment or ("Approved" if decision.decision == APPROVE else "Rejected")


def rejection(node_id: str, decision: Decision) -> Cancelled:
    return Cancelled(
        f"rejected at {node_id}" + (f": {decision.comment}" if decision.comment else "")
    )


async def run_helper(
    director: Director, helper: Graph, iteration: int, variables: Mapping[str, object]
) -> Completed | Halt:
    """Run a body of one node."""
    outcomes = await director.run_body(helper, iteration, variables)
    if isinstance(outcomes, Paused | Cancelled):
        return outcomes
    (name,) = helper.nodes
    outcome = outcomes[name]
    if isinstance(outcome, Completed):
        return outcome
    return Failed(failure_of(outcome) or f"{name} did not run")
