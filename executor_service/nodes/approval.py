"""`approval`: pauses the run until a person decides."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from executor_service.expressions.references import REJECTION_REASON
from executor_service.expressions.templates import parse_template
from executor_service.graph.model import Control, Decision, Director, Step
from executor_service.graph.outcomes import Completed, Outcome
from executor_service.nodes import gates
from executor_service.nodes.keys import Milliseconds, OptionKeys, Text
from executor_service.nodes.kind import NodeKind, Site
from executor_service.nodes.model_call import MODEL_RETRY, ModelCall, model_needs
from executor_service.nodes.model_keys import ModelKeys
from service_kit.errors import InvalidArgument

_CALL_LIMITS = ("idle_timeout", "maxBudgetUsd", "allowed_tools", "denied_tools", "hooks", "sandbox")
_DECISION_SCHEMA = {"properties": {"decision": {"type": "string"}, "text": {"type": "string"}}}


class ReworkKeys(Struct, kw_only=True):
    """Runs after a rejection, and then the gate opens again."""

    prompt: Text
    max_attempts: Annotated[int, Meta(ge=1, le=10)] = 3
    timeout: Milliseconds | None = None


class GateKeys(Struct, kw_only=True):
    message: Text
    capture_response: bool = False
    on_reject: ReworkKeys | None = None
    decisions: tuple[OptionKeys, ...] | None = None
    deadline_ms: Milliseconds | None = None


class ApprovalKeys(ModelKeys, kw_only=True):
    """Pauses the run for a person. The model options are for `on_reject`."""

    approval: GateKeys


def build(keys: ApprovalKeys, site: Site) -> Control:
    gate = keys.approval
    _refuse_idle_limits(keys, site)
    message = site.reads(parse_template(gate.message, site.scope))
    if gate.decisions is not None:
        return gates.ask(message, _decision_ids(gate), gate.deadline_ms)
    question = gates.ask(message, timeout_ms=gate.deadline_ms)
    if gate.on_reject:
        return _with_rework(keys, gate.on_reject, question, site)

    async def run(step: Step, director: Director) -> Outcome:
        answer = await question.run(step, director)
        return (
            _verdict(keys, gates.decision_in(answer)) if isinstance(answer, Completed) else answer
        )

    return Control(run)


def _refuse_idle_limits(keys: ApprovalKeys, site: Site) -> None:
    if keys.timeout:
        site.refuse_ignored(
            "an approval takes no `timeout`; to limit the wait, give it `deadline_ms`, and "
            "to limit the call after a rejection, put it in `on_reject`"
        )
    unset = ModelKeys(id=keys.id)
    for key in () if keys.approval.on_reject else _CALL_LIMITS:
        if getattr(keys, key) != getattr(unset, key):
            site.refuse_ignored(f"`{key}` would do nothing on an approval without `on_reject`")


def _decision_ids(gate: GateKeys) -> tuple[str, ...]:
    ids = tuple(decision.id for decision in gate.decisions or ())
    if gate.on_reject:
        raise InvalidArgument("`decisions` and `on_reject` exclude each other")
    if gates.APPROVE not in ids or len(set(ids)) < len(ids):
        raise InvalidArgument("the ids of `decisions` must differ, and one must be `approve`")
    return ids


def _verdict(keys: ApprovalKeys, decision: Decision) -> Outcome:
    if decision.decision != gates.APPROVE:
        return gates.rejection(keys.id, decision)
    return Completed(gates.comment_or_default(decision) if keys.approval.capture_response else "")


def _with_rework(keys: ApprovalKeys, rework: ReworkKeys, question: Control, site: Site) -> Control:
    gate = site.helper(":gate", "approval", question)
    keys = replace(keys, timeout=rework.timeout or keys.timeout)
    call = ModelCall(keys, site.reads(parse_template(rework.prompt, site.scope)), site)
    fix = site.helper(":on_reject", "prompt", call.work(call.make, MODEL_RETRY))

    async def run(_: Step, director: Director) -> Outcome:
        attempt, about = 1, {gates.ASKED_ABOUT: director.inputs_text}
        while True:
            answer = await gates.run_helper(director, gate, attempt, about)
            if not isinstance(answer, Completed):
                return answer
            decision = gates.decision_in(answer)
            if decision.decision == gates.APPROVE or attempt == rework.max_attempts:
                return _verdict(keys, decision)
            reason: dict[str, object] = {REJECTION_REASON: gates.comment_or_default(decision)}
            fixed = await gates.run_helper(director, fix, attempt, reason)
            if not isinstance(fixed, Completed):
                return fixed
            attempt, about = attempt + 1, {gates.ASKED_ABOUT: fixed.output}

    return Control(run)


KIND = NodeKind(
    ApprovalKeys,
    build,
    needs=model_needs,
    output_schema=lambda keys: _DECISION_SCHEMA if keys.approval.decisions else None,
    barrier=True,
)
