"""`with`: the inputs that a node gives to itself, a block or a child."""

import re
from collections.abc import Iterable, Mapping

from executor_service.expressions.bindings import parse_binding
from executor_service.expressions.environment import input_variable
from executor_service.expressions.references import NODE_NAME
from executor_service.expressions.scope import Binding, Scope
from executor_service.nodes.kind import Site
from service_kit.errors import InvalidArgument


def check_input_names(names: Iterable[str]) -> None:
    by_variable: dict[str, str] = {}
    for name in names:
        if not re.fullmatch(NODE_NAME, name):
            raise InvalidArgument(
                f"{name!r} cannot name an input; use letters, digits, _ and -, a letter first"
            )
        variable = input_variable(name)
        if (other := by_variable.setdefault(variable, name)) != name:
            raise InvalidArgument(f"the inputs `{other}` and `{name}` would both be ${variable}")


def parse_with(written: Mapping[str, object], scope: Scope) -> dict[str, Binding]:
    """Inputs for a block or a child, where a mapping may be a plain value."""
    check_input_names(written)
    return {
        name: parse_binding(value, scope, literal_objects=True) for name, value in written.items()
    }


def bind_with(written: Mapping[str, object], site: Site) -> dict[str, Binding]:
    """A node's inputs for itself."""
    check_input_names(written)
    return {
        name: site.reads(parse_binding(value, site.scope), ancestors=True)
        for name, value in written.items()
    }
