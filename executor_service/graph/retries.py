"""Whether an attempt that did not complete is tried again, and when."""

import re

from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Retry
from executor_service.graph.outcomes import Completed, Failed, Stopped, StopReason

# If a provider asks for a longer wait, the failure stands: an earlier try would only fail again.
LONGEST_ASKED_WAIT_SECONDS = 15 * 60

_FATAL_KINDS = frozenset(
    {FailureKind.LOGIN, FailureKind.CREDIT, FailureKind.QUOTA, FailureKind.BROKEN_PROMISE}
)
_TRANSIENT_KINDS = frozenset(
    {
        FailureKind.RATE_LIMITED,
        FailureKind.OVERLOADED,
        FailureKind.SERVER_ERROR,
        FailureKind.NETWORK,
        FailureKind.CRASHED,
    }
)


def _statuses(*codes: int) -> str:
    """Match HTTP statuses, but not as part of a number or as the number of a line."""
    return rf"(?<![\d.])(?<!line )(?:{'|'.join(map(str, codes))})(?!\.?\d)"


_FATAL_TEXT = re.compile(
    "unauthorized|forbidden|invalid token|authentication failed|permission denied|credit balance"
    f"|session limit|usage limit reached|credit exhaustion|{_statuses(401, 403)}"
)
_TRANSIENT_TEXT = re.compile(
    "timeout|econnrefused|econnreset|etimedout|rate limit|too many requests|overloaded|at capacity"
    f"|network error|socket hang up|exited with code|claude code crash"
    f"|{_statuses(429, 502, 503, 529)}"
)


def retry_delay_seconds(
    retry: Retry,
    attempt: int,
    outcome: Completed | Failed | Stopped,
    now: float,
    *,
    is_model_call: bool = False,
) -> float | None:
    """The wait before the try after `attempt`, or None if this outcome stands."""
    if attempt > retry.extra_attempts or isinstance(outcome, Completed):
        return None
    backoff = retry.delay_ms / 1000 * 2.0 ** (attempt - 1)
    if isinstance(outcome, Stopped):
        timed_out = outcome.reason in (StopReason.TIMEOUT, StopReason.IDLE_TIMEOUT)
        return backoff if timed_out and retry.on_all_errors else None
    if outcome.kind is FailureKind.OTHER and not is_model_call:
        return backoff if _is_retried_by_text(retry, outcome.error.lower()) else None
    if outcome.kind in _FATAL_KINDS:
        return None
    if outcome.kind not in _TRANSIENT_KINDS and not retry.on_all_errors:
        return None
    asked_wait = (outcome.retry_at or 0) - now
    return None if asked_wait > LONGEST_ASKED_WAIT_SECONDS else max(backoff, asked_wait)


def _is_retried_by_text(retry: Retry, message: str) -> bool:
    """Scripts and functions have no typed errors, so the workflow format classes their text."""
    if _FATAL_TEXT.search(message):
        return False
    if _TRANSIENT_TEXT.search(message):
        return True
    return retry.on_all_errors and "auth error" not in message
