"""Bash text with references in it: fixed code, and values that reach it in variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

from executor_service.expressions.environment import given_variables, run_environment
from executor_service.expressions.references import MESSAGE_VARIABLES, STEP_VARIABLES, Reference
from executor_service.expressions.scope import UnresolvedReference
from executor_service.expressions.shell_words import RANGE_END, Findings, Slot, restrict_values
from service_kit.errors import InvalidArgument

if TYPE_CHECKING:
    from executor_service.expressions.scope import Scope
    from executor_service.expressions.shell_flow import Flow
    from executor_service.graph.model import Step

# By its name, or by a name that the script computes.
_READS_A_GIVEN_VARIABLE = re.compile(
    "|".join(("INPUTS_", *MESSAGE_VARIABLES, *STEP_VARIABLES, r"\$\{!"))
)


class ShellText(Struct, frozen=True):
    code: str
    scope: Scope
    # By the name of the variable that the code expands.
    slots: Mapping[str, Slot]
    # None if the code reads no value.
    flow: Flow | None = None

    @property
    def references(self) -> tuple[Reference, ...]:
        parts = (part for slot in self.slots.values() for part in slot.parts)
        return tuple(part for part in parts if not isinstance(part, str))

    def variables(self, step: Step) -> dict[str, str]:
        """What the run adds to the script's environment. Raises if bash would run a value."""
        environment = run_environment(self.scope, step)
        values = {name: self._fill(slot, step) for name, slot in self.slots.items()}
        if self.flow and (unsafe := self.flow.find_unsafe(given_variables(environment) | values)):
            name, requirement = unsafe
            parts = self.slots[name].parts if name in self.slots else ()
            shown = " and ".join(str(part) for part in parts if not isinstance(part, str))
            raise UnresolvedReference(f"{shown or '$' + name} must be {requirement}")
        return environment | values

    def script(self, variables: Mapping[str, str]) -> str:
        """The code to run, given the checked values from `variables`."""
        code = self.code
        for name, slot in self.slots.items():
            if slot.in_range:
                code = code.replace(RANGE_END % name, variables[name].strip())
        return code

    def _fill(self, slot: Slot, step: Step) -> str:
        return "".join(
            [part if isinstance(part, str) else self._text(part, slot, step) for part in slot.parts]
        )

    def _text(self, reference: Reference, slot: Slot, step: Step) -> str:
        text = self.scope.text(reference, step)
        if "\0" in text:
            raise UnresolvedReference(
                f"{reference} holds a NUL character, which bash cannot; "
                "read it in a script or call node instead"
            )
        if not slot.demand.admits(text):
            raise UnresolvedReference(f"{reference} must be {slot.demand.wording}")
        return text


def parse_shell(text: str, scope: Scope) -> ShellText:
    if not (scope.code_mentions(text) or _READS_A_GIVEN_VARIABLE.search(text)):
        return ShellText(text, scope, {})

    from executor_service.expressions.shell_flow import Flow
    from executor_service.expressions.shell_parser import ShellParser, value_variable

    findings = Findings()
    try:
        code = ShellParser(text, findings, scope.code_mentions).rewrite()
    except RecursionError:
        raise InvalidArgument("the shell text is nested too deeply") from None
    restrict_values(findings)
    slots = {value_variable(index): slot for index, slot in enumerate(findings.slots)}
    return ShellText(code, scope, slots, Flow(text, findings))
