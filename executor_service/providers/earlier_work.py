"""Going on with a call in the session where it was interrupted, without I/O."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Continuation
from executor_service.graph.outcomes import Failed, Stopped, StopReason
from executor_service.providers import failures
from executor_service.providers.request import MESSAGE_SEPARATOR, Reply

WOUND_DOWN = Stopped(StopReason.SHUTDOWN, "its executor shut down")

_LONGEST_ERROR = 1000


def message_to_go_on(continuation: Continuation) -> str:
    why = f" by this error: {continuation.cause[:_LONGEST_ERROR]}\n" if continuation.failed else "."
    return (
        f"You were interrupted{why} Your last command may or may not have finished, so check "
        "before you repeat it. Go on with the task from where you were, and give your final "
        "reply in full, as it was asked for."
    )


def never_began(provider: str, session_id: str) -> Failed:
    detail = f"session {session_id} is gone, or does not hold the prompt"
    return failures.failed(provider, FailureKind.SESSION_LOST, detail)


@dataclass(slots=True)
class EarlierWork:
    """What the model said in the earlier attempts of a call."""

    # The messages that a tool call followed.
    kept: list[str] = field(default_factory=list)
    # Those since. They are a final reply or the start of one, which a continuation gives anew.
    last: list[str] = field(default_factory=list)
    # The model had ended its turn.
    is_answered: bool = False
    json_text: str = ""

    def add_text(self, text: str) -> None:
        if text.strip():
            self.last.append(text)

    def add_tool_call(self) -> None:
        self.kept += self.last
        self.last = []

    def add_prompt(self) -> None:
        self.last, self.is_answered, self.json_text = [], False, ""

    def answer(self, session_id: str) -> Reply:
        """The rest of the reply, if `is_answered`."""
        json_text = self.json_text or "".join(self.last[-1:])
        return Reply(MESSAGE_SEPARATOR.join(self.last), session_id, json_text)

    def followed_by(self, outcome: Reply | Failed | Stopped) -> Reply | Failed | Stopped:
        if not (self.kept and isinstance(outcome, Reply)):
            return outcome
        return replace(
            outcome, text=MESSAGE_SEPARATOR.join(filter(None, [*self.kept, outcome.text]))
        )
