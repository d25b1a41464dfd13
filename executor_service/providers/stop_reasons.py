"""Whether the reason that a model gave for stopping means that its answer is whole."""

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures

# Any other reason, known or not, may leave half an answer.
_WHOLE = frozenset(
    {
        # Anthropic
        "end_turn",
        "stop_sequence",
        # OpenAI
        "stop",
        # Compatible servers' names for the model's own end-of-text token
        "eos",
        "eos_token",
    }
)
# The server gave up, so the same request may well succeed later.
_SERVER_FAULTS = frozenset(
    {"abort", "error", "insufficient_system_resource", "network_error", "server_timeout"}
)


def unfinished_answer(provider: str, stop_reason: str) -> Failed | None:
    """The failure of a call whose last response stopped for this reason, if it is one."""
    if stop_reason.lower() in _WHOLE:
        return None
    kind = FailureKind.SERVER_ERROR if stop_reason in _SERVER_FAULTS else FailureKind.BAD_REPLY
    detail = f"the model stopped before its answer was whole ({stop_reason})"
    return failures.failed(provider, kind, detail)
