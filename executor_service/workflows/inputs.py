"""A workflow's declared inputs, and the values given for them."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import UNSET, Struct

from executor_service.nodes.inputs import check_input_names
from executor_service.workflows.problems import suggestion
from service_kit.errors import InvalidArgument


class InputKeys(Struct, kw_only=True):
    """An input, read as $INPUTS.name or from the environment variable INPUTS_NAME."""

    required: bool = False
    default: Any = UNSET
    description: str = ""


Declared = Mapping[str, InputKeys | None] | None


def check_declaration(declared: Declared) -> None:
    check_input_names(declared or ())
    for name, keys in (declared or {}).items():
        if keys and keys.required and keys.default is not UNSET:
            raise InvalidArgument(f"input `{name}` has a default, so it cannot be required")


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
