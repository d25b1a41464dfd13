"""The names that a node can use, and what they stand for in a running step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol, cast

from msgspec import Struct, field
from msgspec.structs import replace

from executor_service.expressions.fields import Declared, Reached, follow
from executor_service.expressions.json_values import NOT_JSON, json_in, text_of
from executor_service.expressions.references import (
    LOOP_PREV,
    MESSAGE_VARIABLES,
    PACK_DIR,
    RUN_FACTS,
    InputReference,
    Mention,
    OutputReference,
    Reference,
    VariableReference,
    find_mentions,
)
from executor_service.graph.model import RunContext, Step
from executor_service.graph.outcomes import Completed, Ended, counts_as_skipped, failure_of
from service_kit.errors import FailedPrecondition


class UnresolvedReference(FailedPrecondition):
    """A reference has no value, which fails the node that holds it."""


class Producer(Struct, frozen=True):
    # Its key in `Step.outcomes`.
    node_id: str
    # The properties of its `output_format`, or None if it declares none.
    fields: Declared | None = None


class Binding(Protocol):
    """The value of an input. It keeps the scope that it was written in."""

    @property
    def scope(self) -> Scope: ...
    @property
    def references(self) -> tuple[Reference, ...]: ...

    def value(self, step: Step) -> object: ...


class Scope(Struct, frozen=True, eq=False):
    # By the name that references use. Parsing does not read it, so it may be filled in later.
    producers: Mapping[str, Producer] = field(default_factory=dict)
    # These hide the run's inputs of the same name.
    inputs: Mapping[str, Binding] = field(default_factory=dict)
    # In an included block. Elsewhere inputs reach a shell or script only by its environment.
    in_block: bool = False
    # Producers that the node does not wait for. It never sees them, however early they end.
    unready: frozenset[str] = frozenset()
    # The folder of the workflow's pack among the run's files, if it is in one.
    pack: str = ""

    def with_inputs(self, bindings: Mapping[str, Binding]) -> Scope:
        return replace(self, inputs={**self.inputs, **bindings}) if bindings else self

    def code_mentions(self, code: str) -> list[Mention]:
        """Those that are replaced in a shell or script."""
        return [each for each in find_mentions(code) if self._reaches_code(each.reference)]

    def _reaches_code(self, reference: Reference) -> bool:
        if isinstance(reference, VariableReference):
            return reference.name in RUN_FACTS
        return self.in_block or isinstance(reference, OutputReference)

    def input_values(self, step: Step) -> dict[str, object]:
        bound = {name: binding.value(step) for name, binding in self.inputs.items()}
        return {**step.run.inputs, **bound}

    def text(self, reference: Reference, step: Step) -> str:
        if isinstance(reference, OutputReference) and not reference.field:
            completed = self._completed(reference, step)
            return completed.output if completed else ""
        return text_of(self.value(reference, step))

    def value(self, reference: Reference, step: Step) -> object:
        """With its JSON type. A whole output is text, unless it was checked against a schema."""
        if isinstance(reference, OutputReference):
            return self._output_value(reference, step)
        if isinstance(reference, InputReference):
            return self._input_value(reference, step)
        if reference.name == PACK_DIR:
            return str(step.run.files_dir / self.pack) if self.pack else str(reference)
        return variable_text(reference.name, step)

    def reach(self, reference: OutputReference, step: Step) -> Reached:
        """How far the fields of a reference lead."""
        completed = self._completed(reference, step)
        if completed is None:
            if reference.previous:
                return Reached("")
            raise _unreadable(reference, "was skipped")
        document = _json_of(completed)
        if not isinstance(document, dict):
            raise _unreadable(reference, "did not give a JSON object")
        path = (reference.field, *reference.deeper)
        return follow(document, path, self.producers[reference.node].fields)

    def was_skipped(self, reference: OutputReference, step: Step) -> bool:
        outcome = self._outcome(reference, step)
        return outcome is not None and counts_as_skipped(outcome)

    def _input_value(self, reference: InputReference, step: Step) -> object:
        if reference.name in self.inputs:
            return self.inputs[reference.name].value(step)
        if reference.name in step.run.inputs:
            return step.run.inputs[reference.name]
        known = ", ".join(sorted({*self.inputs, *step.run.inputs})) or "none"
        raise UnresolvedReference(f"{reference} has no value; the inputs that do: {known}")

    def _output_value(self, reference: OutputReference, step: Step) -> object:
        if reference.field:
            reached = self.reach(reference, step)
            if reached.complaint:
                raise _unreadable(reference, reached.complaint)
            return reached.with_rest_as_text()
        completed = self._completed(reference, step)
        if completed is None:
            return ""
        if completed.structured and (value := _json_of(completed)) is not NOT_JSON:
            return value
        return completed.output

    def _completed(self, reference: OutputReference, step: Step) -> Completed | None:
        """None if the node was skipped, or has no previous iteration."""
        outcome = self._outcome(reference, step)
        if isinstance(outcome, Completed):
            return outcome
        if reference.previous:
            return None
        if outcome is None:
            raise _unreadable(reference, "has not run yet; add it to depends_on")
        if failure_of(outcome) is not None:
            raise _unreadable(reference, "failed")
        return None

    def _outcome(self, reference: OutputReference, step: Step) -> Ended | None:
        producer = self.producers.get(reference.node)
        if producer is None:
            raise _unreadable(reference, "does not exist")
        if reference.previous:
            previous = cast("Mapping[str, Ended]", step.variables.get(LOOP_PREV, {}))
            return previous.get(producer.node_id)
        return None if reference.node in self.unready else step.outcomes.get(producer.node_id)


def variable_text(name: str, step: Step) -> str:
    if name in MESSAGE_VARIABLES:
        return step.run.message
    if name in _RUN_FACTS:
        return str(_RUN_FACTS[name](step.run))
    return text_of(step.variables.get(name, ""))


def _base_branch(run: RunContext) -> str:
    if not run.base_branch:
        raise UnresolvedReference(
            "$BASE_BRANCH is unknown here; pass --base or set worktree.baseBranch in the config"
        )
    return run.base_branch


_RUN_FACTS: Mapping[str, Callable[[RunContext], object]] = {
    "ARTIFACTS_DIR": lambda run: run.artifacts_dir,
    "BASE_BRANCH": _base_branch,
    "DOCS_DIR": lambda run: run.settings.docs_dir,
    "STATE_DIR": lambda run: run.state_dir,
    "WORKFLOW_ID": lambda run: run.run_id,
}


def _json_of(completed: Completed) -> object:
    """Parsed once and shared by every reader, so none may change it."""
    if "json" not in completed.memo:
        completed.memo["json"] = json_in(completed.output)
    return completed.memo["json"]


def _unreadable(reference: OutputReference, why: str) -> UnresolvedReference:
    return UnresolvedReference(f"cannot read {reference}: node '{reference.node}' {why}")
