"""What `loop` and `loop_group` share: iterating, finishing, and the gate between iterations.

It is a replay. After a pause or a crash it starts again at iteration 1, and every step that had
finished answers at once with what it gave before.
"""

from collections import ChainMap
from collections.abc import Awaitable, Callable, Mapping
from itertools import count
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from executor_service.expressions.json_values import json_in
from executor_service.expressions.references import (
    LOOP_CHECK_OUTPUT,
    LOOP_PREV_OUTPUT,
    LOOP_USER_INPUT,
)
from executor_service.expressions.templates import parse_template
from executor_service.graph.model import Attempt, Control, Director, Step, Work
from executor_service.graph.outcomes import Completed, Ended, Failed, Outcome
from executor_service.nodes import gates
from executor_service.nodes.bash import read_shell, run_shell
from executor_service.nodes.keys import Milliseconds, Text
from executor_service.nodes.kind import Site
from executor_service.nodes.sessions import Session
from executor_service.nodes.signals import gives_signal, without_signals
from service_kit.errors import InvalidArgument
from service_kit.masking import mask_excerpt

_BODY_OUTCOMES = "body outcomes"
# The first line of a check's output, if it passed. What a failed check printed follows its own.
_FINISHED = "finished"
_CHECK_CHARACTERS = 20_000


class RepetitionKeys(Struct, kw_only=True):
    max_iterations: Annotated[int, Meta(ge=1)]
    until: Text | None = None
    until_bash: Text | None = None
    until_bash_timeout: Milliseconds | None = None
    fresh_context: bool = False
    interactive: bool = False
    gate_message: Text | None = None
    signal_completes: bool = False


class Iteration(Struct, frozen=True):
    """What one iteration gave."""

    result: Completed
    session: Session | None = None
    outcomes: Mapping[str, Ended] = field(default_factory=dict)
    # By node, the latest outcome that completed, in this iteration or an earlier one.
    latest_completed: Mapping[str, Completed] = field(default_factory=dict)
    # It ended with a person's answer, which allows another even past `max_iterations`.
    was_answered: bool = False


# Takes the iteration's number, the one before it and the variables that its nodes get.
Iterate = Callable[
    [Step, Director, int, Iteration, dict[str, object]], Awaitable[Iteration | gates.Halt]
]


class Repetition:
    def __init__(
        self,
        keys: RepetitionKeys,
        iterate: Iterate,
        site: Site,
        after: Site,
        check_ms: float,
        until_field: str = "",
    ) -> None:
        """`after` is where `until_bash` and `gate_message` are read.

        `check_ms` is the time limit of `until_bash`, unless it has its own.
        """
        if not (keys.until or keys.until_bash or until_field):
            raise InvalidArgument("a loop needs `until`, `until_bash` or `until_field` to end it")
        self._keys = keys
        self._iterate = iterate
        self._node_id = site.ledger_id
        self._signal = keys.until.strip() if keys.until else None
        self._until_field = until_field
        self._check = self._gate = None
        if keys.until_bash:
            check = _check(keys.until_bash, after, keys.until_bash_timeout or check_ms)
            self._check = site.helper(":until_bash", "bash", check)
        elif keys.until_bash_timeout:
            site.refuse_ignored("`until_bash_timeout` limits nothing without `until_bash`")
        if keys.interactive:
            if not keys.gate_message:
                raise InvalidArgument("an interactive loop needs a `gate_message`")
            self._gate = site.helper(":gate", "approval", _gate(keys.gate_message, after))
        elif keys.gate_message:
            site.refuse_ignored("`gate_message` opens no gate without `interactive: true`")

    async def run(self, step: Step, director: Director) -> Outcome:
        keys, last, comment = self._keys, Iteration(Completed("")), ""
        printed: object = ""
        for number in count(1):
            variables: dict[str, object] = {
                LOOP_PREV_OUTPUT: last.result.output,
                LOOP_CHECK_OUTPUT: printed,
                LOOP_USER_INPUT: comment,
            }
            previous = replace(last, session=None) if keys.fresh_context else last
            current = await self._iterate(step, director, number, previous, variables)
            if isinstance(current, Failed):
                return Failed(f"iteration {number}: {current.error}")
            if not isinstance(current, Iteration):
                return current
            variables[_BODY_OUTCOMES] = current.outcomes
            finished = await self._is_finished(director, number, current.result, variables)
            if not isinstance(finished, bool):
                return finished
            last = replace(current, result=self._cleaned(current.result))
            printed = variables[LOOP_CHECK_OUTPUT]
            may_go_on = number < keys.max_iterations or current.was_answered
            if finished and (not self._gate or number > 1 or keys.signal_completes):
                return last.result
            if self._gate and (finished or may_go_on):
                about = variables | {gates.ASKED_ABOUT: last.result.output}
                answer = await gates.run_helper(director, self._gate, number, about)
                if not isinstance(answer, Completed):
                    return answer
                decision = gates.decision_in(answer)
                if decision.decision != gates.APPROVE:
                    return gates.rejection(self._node_id, decision)
                if finished and not decision.comment:
                    return last.result
                comment = gates.comment_or_default(decision)
            if not may_go_on:
                break
        return Failed(
            f"the loop did not finish within max_iterations ({keys.max_iterations})", exhausted=True
        )

    async def _is_finished(
        self, director: Director, number: int, result: Completed, variables: dict[str, object]
    ) -> bool | gates.Halt:
        """Leaves what the check printed in `variables`."""
        fields = json_in(result.output) if self._until_field else None
        by_field = isinstance(fields, dict) and fields.get(self._until_field) is True
        if by_field or (self._signal and gives_signal(result.output, self._signal)):
            variables[LOOP_CHECK_OUTPUT] = ""
            return True
        if self._check is None:
            return False
        checked = await gates.run_helper(director, self._check, number, variables)
        if isinstance(checked, Failed):
            return Failed(f"until_bash, in iteration {number}: {checked.error}")
        if not isinstance(checked, Completed):
            return checked
        verdict, _, variables[LOOP_CHECK_OUTPUT] = checked.output.partition("\n")
        return verdict == _FINISHED

    def _cleaned(self, result: Completed) -> Completed:
        output = (
            result.output if result.structured else without_signals(result.output, self._signal)
        )
        return Completed(output, result.structured, result.session_id)


def _after_body(step: Step) -> Step:
    outcomes = step.variables[_BODY_OUTCOMES]
    return Step(step.run, ChainMap(outcomes, step.outcomes), step.variables)  # type: ignore[arg-type]


def _check(text: str, site: Site, timeout_ms: float) -> Work:
    shell = read_shell(text, site)
    # Test runners print to either stream. On the first line, so that line numbers stay right.
    shell = replace(shell, code=f"exec 2>&1; {shell.code}")

    async def run(step: Step, attempt: Attempt) -> Completed:
        ended = await run_shell(shell, _after_body(step), attempt)
        printed = (ended.stdout + ended.stderr_tail).rstrip()
        if len(printed) > _CHECK_CHARACTERS:
            printed = mask_excerpt(printed[-_CHECK_CHARACTERS:])
        if replace(ended, stderr_tail=printed).shows_a_kill():
            attempt.mark_short()
        if not ended.status:
            return Completed(_FINISHED)
        # No variable can hold a NUL.
        printed = printed.replace("\0", "")
        return Completed(f"not {_FINISHED}: exit status {ended.status}\n{printed}".rstrip())

    return Work(run, timeout_ms=timeout_ms)


def _gate(message: str, site: Site) -> Control:
    question = gates.ask(site.reads(parse_template(message, site.scope)))
    return Control(lambda step, director: question.run(_after_body(step), director))
