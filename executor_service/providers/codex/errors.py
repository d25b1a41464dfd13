"""What Codex's errors mean."""

from collections.abc import Mapping

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.request import Json
from executor_service.providers.stop_reasons import unfinished_answer

_STATUS_OF_ERROR = {
    "unauthorized": 401,
    "apiKeySpendLimitExceeded": 402,
    "projectSpendLimitExceeded": 402,
    "organizationSpendLimitExceeded": 402,
    "usageLimitExceeded": 402,
    "rateLimitExceeded": 429,
    "internalServerError": 500,
    "flexUnavailable": 503,
    "policyCapacityUnavailable": 503,
    "serverOverloaded": 503,
}
# Codex has no error code for these.
_LOST_SESSION = ("no rollout found", "missing source rollout")
_LOST_STREAM = "stream disconnected"
_INCOMPLETE = "Incomplete response returned, reason: "


def detail_of(error: Json) -> str:
    return str(error.get("additionalDetails") or error["message"])


def status_of(error: Json) -> int | None:
    info = error.get("codexErrorInfo")
    if isinstance(info, Mapping):
        status: int | None = next(iter(info.values())).get("httpStatusCode")
        return status
    return _STATUS_OF_ERROR.get(info or "")


def lost_connection(error: Json) -> bool:
    """Or treated an unfinished response like one. Either way its usage is not recorded."""
    if status_of(error):
        return False
    is_typed = isinstance(error.get("codexErrorInfo"), Mapping)
    return is_typed or any(words in detail_of(error) for words in (_LOST_STREAM, _INCOMPLETE))


def turn_failure(error: Json, rate_limits: Json) -> Failed:
    """`rate_limits` is Codex's latest snapshot of a subscription's limits."""
    windows = [window for name in ("primary", "secondary") if (window := rate_limits.get(name))]
    # An API account without credit gets the same error, but has neither plan nor windows.
    has_subscription = windows or rate_limits.get("planType")
    if error.get("codexErrorInfo") == "usageLimitExceeded" and has_subscription:
        resets = [w["resetsAt"] for w in windows if w["usedPercent"] >= 100 and w.get("resetsAt")]
        return failures.failed(
            "codex", FailureKind.QUOTA, detail_of(error), max(resets, default=None)
        )
    stop_reason = detail_of(error).partition(_INCOMPLETE)[2]
    if stop_reason and (unfinished := unfinished_answer("codex", stop_reason)):
        return unfinished
    if lost_connection(error):
        return failures.disconnected("codex", detail_of(error))
    return failures.refused("codex", status_of(error), detail_of(error))


def request_failure(message: str) -> Failed:
    """Codex itself turned down something that it was asked to do."""
    is_lost = any(words in message for words in _LOST_SESSION)
    kind = FailureKind.SESSION_LOST if is_lost else FailureKind.REJECTED
    return failures.failed("codex", kind, message)
