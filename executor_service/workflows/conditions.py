"""A node's `when` and `superseded_by`, and the conditions of the includes that brought it in."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from executor_service.expressions.conditions import When, parse_when
from executor_service.expressions.references import OutputReference
from executor_service.graph.joins import is_triggered
from executor_service.graph.model import Condition, Step, Supersede, TriggerRule
from executor_service.nodes.keys import SupersedeKeys
from executor_service.workflows.document import NodeSpec
from executor_service.workflows.plan import Frame
from executor_service.workflows.problems import Location
from executor_service.workflows.wiring import Reader
from service_kit.errors import InvalidArgument


def condition_of(reader: Reader) -> Condition | None:
    conditions: list[Condition | None] = []
    for entrance in reader.node.entrances:
        reader.waits_for.update(entrance.depends_on)
        triggered = partial(_any_is_triggered, entrance.rules, entrance.depends_on)
        conditions += triggered, _when(reader, entrance.inclusion.spec, entrance.inclusion.caller)
    conditions.append(_when(reader, reader.node.spec, reader.node.frame))
    present = [condition for condition in conditions if condition]
    return partial(_all_hold, present) if len(present) > 1 else next(iter(present), None)


def supersedes_of(reader: Reader, readers: Mapping[str, Reader]) -> tuple[Supersede, ...]:
    """`readers` are those of its graph, by node."""
    node, wiring = reader.node, reader.wiring
    location, producers = node.spec.location.at("superseded_by"), node.frame.scope.producers
    supersedes = []
    for entry in node.spec.keys.superseded_by:
        keys = SupersedeKeys(node=entry) if isinstance(entry, str) else entry
        producer = producers.get(keys.node)
        check = readers.get(producer.node_id) if producer else None
        if check is None or check is reader or check.node.frame is not node.frame:
            message = f"`superseded_by` names `{keys.node}`, which is no other node beside it"
            wiring.problems.error(location, message, "" if producer else keys.node, producers)
            continue
        when = _parse(keys.when, check, location, node.frame) if keys.when else None
        if when:
            # It is asked when the check ends, so the check waits for whatever else it reads.
            check.read(_without(when, keys.node), location, node.frame)
        too_late = f"`{check.node.id}` runs after this node, so it can never supersede it"
        wiring.expect_order(node.id, check.node.id, False, location, too_late)
        supersedes.append(Supersede(check.node.id, when))
    return tuple(supersedes)


def _when(reader: Reader, spec: NodeSpec, frame: Frame) -> When | None:
    if spec.keys.when is None:
        return None
    location = spec.location.at("when")
    when = _parse(spec.keys.when, reader, location, frame)
    return reader.read(when, location, frame) if when else None


def _parse(text: str, reader: Reader, location: Location, frame: Frame) -> When | None:
    problems = reader.wiring.problems
    try:
        when = parse_when(text, frame.scope)
    except InvalidArgument as error:
        problems.refuse(location, error)
        return None
    for reference in when.references:
        if not isinstance(reference, OutputReference) or reference.field:
            continue
        producer = frame.scope.producers.get(reference.node)
        if producer and (holder := reader.beside(producer.node_id)):
            spec = holder.wiring.plan.nodes[producer.node_id].spec
            if spec.kind.gives_prose and spec.output_schema is None:
                problems.error(
                    location,
                    f"{reference} is free text, so comparing all of it is unreliable; "
                    "compare a field, and give a model node an `output_format`",
                )
    return when


def _any_is_triggered(rules: Iterable[TriggerRule], needs: Sequence[str], step: Step) -> bool:
    return any(is_triggered(rule, needs, step.outcomes) for rule in rules)


def _all_hold(conditions: Sequence[Condition], step: Step) -> bool:
    return all(condition(step) for condition in conditions)


def _without(when: When, node: str) -> When:
    comparisons = tuple(
        comparison
        for alternative in when.alternatives
        for comparison in alternative
        if getattr(comparison.subject, "node", None) != node
    )
    return When((comparisons,), when.scope)
