"""A workflow's declared inputs, and the values given for them."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msgspec import UNSET, Struct

from executor_service.expressions.environment import input_variable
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

# As in `"INPUTS_" + name` or `INPUTS_$name`.
_COMPUTED_NAME = re.compile(r"INPUTS_(?!\w)")
_NAMED = re.compile(r"INPUTS(?:\.([\w-]+)|_(\w+))")


def sound_declarations(
    raw: Mapping[str, Any], location: Location, problems: Problems
) -> dict[str, Any]:
    """Those that are not are reported and left out."""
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


def defaults_named_in(declared: Declared, text: str) -> list[str]:
    """As NAME=VALUE, the defaults of the inputs that a text names in either spelling."""
    if not declared:
        return []
    named = _named_in(text)
    return [line for variable, line in default_lines(declared).items() if variable in named]


def default_lines(declared: Declared) -> dict[str, str]:
    """Each default as NAME=VALUE, by the input's environment variable."""
    return {input_variable(name): f"{name}={value!r}" for name, value in defaults(declared).items()}


def defaults_named_nowhere(declared: Declared, texts: Iterable[str]) -> list[str]:
    """Only a program that a node starts can be reading these."""
    lines = default_lines(declared)
    named = set[str]().union(*map(_named_in, texts)) if lines else ()
    return [line for variable, line in lines.items() if variable not in named]


def computes_a_name(text: str) -> bool:
    return _COMPUTED_NAME.search(text) is not None


def _named_in(text: str) -> set[str]:
    return {input_variable(dotted or bare) for dotted, bare in _NAMED.findall(text)}


def bind_inputs(
    workflow: str, declared: Declared, given: Mapping[str, object]
) -> dict[str, object]:
    check_given(workflow, declared, given)
    return {**defaults(declared), **given}
