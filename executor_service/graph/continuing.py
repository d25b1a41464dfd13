"""Whether a model call goes on from its last attempt, and how long it waits for its provider."""

from executor_service.graph.failures import FailureKind
from executor_service.graph.model import Continuation, Retry
from executor_service.graph.outcomes import Completed, Failed, Stopped
from executor_service.graph.recovery import Recorded, Recovery, was_superseded

# How long a provider may refuse a call as overloaded or rate limited, without any progress.
LONGEST_OUTAGE_SECONDS = 2 * 3600
# A subscription's longest limit is a week's.
LONGEST_QUOTA_SECONDS = 8 * 86400
_SHORTEST_WAIT_SECONDS = 10
_LONGEST_WAIT_SECONDS = 300

SESSION_IS_GONE = "its session is gone"


def how_to_begin(last: Recorded | None, call: str, recovery: Recovery) -> Continuation | str:
    """`last` is the node's latest attempt that was sent, and `call` the hash of what is asked now.

    A text says why the unfinished work of `last` is not gone on with. It is empty if there is none.
    """
    if last is None or isinstance(last.outcome, Completed) or was_superseded(last):
        return ""
    if last.invocation < recovery.afresh_in:
        return "as asked"
    if not (last.session_id and last.note.call):
        return SESSION_IS_GONE
    if last.note.call != call:
        return "its prompt or inputs changed"
    if isinstance(last.outcome, Failed):
        return Continuation(last.session_id, last.outcome.error, failed=True)
    cause = last.outcome.detail if isinstance(last.outcome, Stopped) else "its executor was lost"
    return Continuation(last.session_id, cause)


def time_to_try_again(failure: Failed, retry: Retry, since: float, now: float) -> float | None:
    """For a call whose retries are used up, and which has been refused since `since`.

    None if the failure stands. A node that sets its own `retry` gets no more than that.
    """
    asked = failure.retry_at or 0
    if failure.kind is FailureKind.QUOTA and asked > now:
        return asked if asked - now <= LONGEST_QUOTA_SECONDS else None
    is_busy = failure.kind in (FailureKind.RATE_LIMITED, FailureKind.OVERLOADED)
    if not (failure.kind is FailureKind.QUOTA or (is_busy and retry.waits_out_outages)):
        return None
    # Each wait is as long as all before it.
    wait = min(max(now - since, _SHORTEST_WAIT_SECONDS), _LONGEST_WAIT_SECONDS)
    at = max(asked, now + wait)
    return at if at - since <= LONGEST_OUTAGE_SECONDS else None
