"""Whether an attempt that did not complete is tried again, and when."""

import re

from executor_service.graph.model import Retry
from executor_service.graph.outcomes import Completed, Failed, Stopped, StopReason


def _statuses(*codes: int) -> str:
    """Match HTTP statuses, but not as part of a number or as the number of a line."""
    return rf"(?<![\d.])(?<!line )(?:{'|'.join(map(str, codes))})(?!\.?\d)"


_FATAL = re.compile(
    "unauthorized|forbidden|invalid token|authentication failed|permission denied|credit balance"
    f"|session limit|usage limit reached|credit exhaustion|{_statuses(401, 403)}"
)
_TRANSIENT = re.compile(
    "timeout|econnrefused|econnreset|etimedout|rate limit|too many requests|overloaded|at capacity"
    f"|network error|socket hang up|exited with code|claude code crash"
    f"|{_statuses(429, 502, 503, 529)}"
)


def retry_delay_seconds(
    retry: Retry, attempt: int, outcome: Completed | Failed | Stopped
) -> float | None:
    """The wait before the try after `attempt`, or None if this outcome stands."""
    if attempt > retry.extra_attempts or not _is_retried(retry, outcome):
        return None
    return retry.delay_ms / 1000 * 2.0 ** (attempt - 1)


def _is_retried(retry: Retry, outcome: Completed | Failed | Stopped) -> bool:
    if isinstance(outcome, Completed):
        return False
    if isinstance(outcome, Stopped):
        timed_out = outcome.reason in (StopReason.TIMEOUT, StopReason.IDLE_TIMEOUT)
        return timed_out and retry.on_all_errors
    message = outcome.error.lower()
    if _FATAL.search(message):
        return False
    if _TRANSIENT.search(message):
        return True
    return retry.on_all_errors and "auth error" not in message
