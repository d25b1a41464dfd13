"""What `loop` and `loop_group` share: iterating, finishing, and the gate between iterations.

It is a replay. After a pause or a crash it starts again at iteration 1, and every step that had
finished answers at once with what it gave before.
"""

from collections import ChainMap
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from executor_service.expressions.json_values import json_in
from executor_service.expressions.references import LOOP_PREV_OUTPUT, LOOP_USER_INPUT
from executor_service.expressions.templates import parse_template
from executor_service.graph.model import Attempt, Control, Director, Step, Work
from executor_service.graph.outcomes import Completed, Ended, Failed, Outcome
from executor_service.nodes import gates
from executor_service.nodes.bash import DEFAULT_TIMEOUT_MS, read_shell, run_shell
from executor_service.nodes.keys import Text
from executor_service.nodes.kind import Site
from executor_service.nodes.sessions import Session
from executor_service.nodes.signals import gives_signal, without_signals
from service_kit.errors import InvalidArgument

RETRY_REFUSED = {"retry": "a loop is not tried again as a whole; `resume` goes on where it failed"}

_BODY_OUTCOMES = "body outcomes"
_FINISHED = "finished"


class RepetitionKeys(Struct, kw_only=True):
    max_iterations: Annotated[int, Meta(ge=1)]
    until: Text | None = None
    until_bash: Text | None = None
    fresh_context: bool = False
    interactive: bool = False
    gate_message: Text | None = None
    signal_completes: bool = False


class Iteration(Struct, frozen=True):
    """What one iteration gave."""

    result: Completed
    session: Session | None = None
    outcomes: Mapping[str, Ended] = field(default_factory=dict)


# Takes the iteration's number, the one before it and the variables that its nodes get.
Iterate = Callable[
    [Step, Director, int, Iteration, dict[str, object]], Awaitable[Iteration | gates.Halt]
]


class Repetition:
    def __init__(
        self, keys: RepetitionKeys, iterate: Iterate, site: Site, after: Site, until_field: str = ""
    ) -> None:
        """`after` is where `until_bash` and `gate_message` are read."""
        if not (keys.until or keys.until_bash or until_field):
            raise InvalidArgument("a loop needs `until`, `until_bash` or `until_field` to end it")
        self._keys = keys
        self._iterate = iterate
        self._node_id = site.ledger_id
        self._signal = keys.until.strip() if keys.until else None
        self._until_field = until_field
        self._check = self._gate = None
        if keys.until_bash:
            self._check = site.helper(":until_bash", "bash", _check(keys.until_bash, after))
        if keys.interactive:
            if not keys.gate_message:
                raise InvalidArgument("an interactive loop needs a `gate_message`")
            self._gate = site.helper(":gate", "approval", _gate(keys.gate_message, after))
        elif keys.gate_message:
            site.refuse_ignored("`gate_message` opens no gate without `interactive: true`")

    async def run(self, step: Step, director: Director) -> Outcome:
        keys, last, comment = self._keys, Iteration(Completed("")), ""
        for number in range(1, keys.max_iterations + 1):
            variables: dict[str, object] = {
                LOOP_PREV_OUTPUT: last.result.output,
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
            if finished and (not self._gate or number > 1 or keys.signal_completes):
                return last.result
            if self._gate and (finished or number < keys.max_iterations):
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
        return Failed(
            f"the loop did not finish within max_iterations ({keys.max_iterations})", exhausted=True
        )

    async def _is_finished(
        self, director: Director, number: int, result: Completed, variables: dict[str, object]
    ) -> bool | gates.Halt:
        if self._signal and gives_signal(result.output, self._signal):
            return True
        fields = json_in(result.output) if self._until_field else None
        if isinstance(fields, dict) and fields.get(self._until_field) is True:
            return True
        if self._check is None:
            return False
        checked = await gates.run_helper(director, self._check, number, variables)
        if isinstance(checked, Failed):
            return Failed(f"until_bash, in iteration {number}: {checked.error}")
        return checked.output == _FINISHED if isinstance(checked, Completed) else checked

    def _cleaned(self, result: Completed) -> Completed:
        output = (
            result.output if result.structured else without_signals(result.output, self._signal)
        )
        return Completed(output, result.structured, result.session_id)


def _after_body(step: Step) -> Step:
    outcomes = step.variables[_BODY_OUTCOMES]
    return Step(step.run, ChainMap(outcomes, step.outcomes), step.variables)  # type: ignore[arg-type]


def _check(text: str, site: Site) -> Work:
    shell = read_shell(text, site)

    async def run(step: Step, attempt: Attempt) -> Completed:
        status = (await run_shell(shell, _after_body(step), attempt)).status
        return Completed(f"not {_FINISHED}: exit status {status}" if status else _FINISHED)

    return Work(run, timeout_ms=DEFAULT_TIMEOUT_MS)


def _gate(message: str, site: Site) -> Control:
    question = gates.ask(site.reads(parse_template(message, site.scope)))
    return Control(lambda step, director: question.run(_after_body(step), director))
