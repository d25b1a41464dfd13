"""A workflow's declared inputs, and the values given for them."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import UNSET, Struct

from executor_service.expressions.json_values import text_of
from executor_service.graph.model import DeclaredInput
from executor_service.nodes.inputs import check_input_names
from executor_service.workflows.problems import Location, Problems, suggestion
from executor_service.workflows.shapes import convert
from service_kit.errors import InvalidArgument


class InputKeys(Struct, kw_only=True):
    """An input, read as $INPUTS.name or from the environment variable INPUTS_NAME."""

    required: bool = False
    default: Any = UNSET
    description: str = ""


Declared = Mapping[str, InputKeys | None] | None


def valid_declarations(
    raw: Mapping[str, Any], location: Location, problems: Problems
) -> dict[str, Any]:
    """The declarations that are valid. The others are reported."""
    complaints = {name: _complaint_about(name, keys, location) for name, keys in raw.items()}
    for name, complaint in complaints.items():
        if complaint and isinstance(raw[name], dict) and raw[name].get("required"):
            problems.refuse_ignored(location.at(name), f"input `{name}`: {complaint}")
        elif complaint:
            problems.warn(location.at(name), f"input `{name}` is ignored: {complaint}")
    return {name: keys for name, keys in raw.items() if not complaints[name]}


def _complaint_about(name: str, raw: object, location: Location) -> str:
    try:
        check_input_names([name])
    except InvalidArgument as error:
        return str(error)
    trial = Problems()
    keys = convert({} if raw is None else raw, InputKeys, location, trial)
    if keys is None:
        return trial.errors[0].message
    contradicts = keys.required and keys.default is not UNSET
    return "it has a default, so it cannot be required" if contradicts else ""


def check_given(workflow: str, declared: Declared, given: Collection[str]) -> None:
    check_input_names(given)
    if not declared:
        return
    complaints = [
        f"workflow {workflow} has no input `{name}`"
        + (suggestion(name, declared) or f"; it takes {', '.join(declared)}")
        for name in given
        if name not in declared
    ] + [
        f"workflow {workflow} needs the input `{name}`"
        + (f" ({keys.description.strip()})" if keys.description else "")
        for name, keys in declared.items()
        if keys and keys.required and name not in given
    ]
    if complaints:
        raise InvalidArgument("\n".join(complaints))


def described(declared: Declared) -> tuple[DeclaredInput, ...]:
    each = {name: keys or InputKeys() for name, keys in (declared or {}).items()}
    return tuple(
        DeclaredInput(
            name,
            keys.required,
            "" if keys.default is UNSET else text_of(keys.default),
            keys.description,
        )
        for name, keys in each.items()
    )


def defaults(declared: Declared) -> dict[str, object]:
    return {
        name: keys.default
        for name, keys in (declared or {}).items()
        if keys and keys.default is not UNSET
    }


def bind_inputs(
    workflow: str, declared: Declared, given: Mapping[str, object]
) -> dict[str, object]:
    check_given(workflow, declared, given)
    return {**defaults(declared), **given}
