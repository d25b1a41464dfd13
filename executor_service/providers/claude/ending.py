"""Whether Claude Code's result means that the work was done, without I/O."""

from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Failed
from executor_service.providers import failures
from executor_service.providers.request import Json
from executor_service.providers.stop_reasons import unfinished_answer

# The model ended its turn. A Stop hook that says `continue: false` comes after that.
_GOOD_ENDS = ("completed", "stop_hook_prevented")
_EARLY_ENDS = {
    "hook_stopped": "a hook stopped the call",
    "tool_deferred": "a hook deferred a tool call",
}
_STATUS_OF_ERROR = {"authentication_failed": 401, "rate_limit": 429}
# Claude Code has no error code for this.
_LOST_SESSION = "No conversation found with session ID"


class Ending:
    """Collects what Claude Code says along the way about how the call will end."""

    def __init__(self) -> None:
        # The `error` of the last message that Claude Code wrote itself.
        self.error_kind = ""
        self.rate_limit: Json = {}
        self._objection = ""

    def read_system(self, data: Json) -> None:
        if data.get("prevent_continuation"):
            reason = (data.get("prompt_submit_outcome") or {}).get("reason") or data.get("content")
            self._objection = f"a hook stopped the call: {reason}"
        elif data.get("key") == "stop-hook-block-cap":
            self._objection = "a Stop hook went on rejecting the answer until Claude Code gave up"

    def went_unanswered(self, result: Json) -> bool:
        if result.get("terminal_reason") != "api_error" or result.get("api_error_status"):
            return False
        return self.error_kind in ("", "unknown", "server_error")

    def failure(self, result: Json, stop_reason: str | None) -> Failed | None:
        """`stop_reason` is the last response's, or None if the model was never asked."""
        if result.get("is_error"):
            return self._error(result)
        if (end := result.get("terminal_reason") or "completed") not in _GOOD_ENDS:
            return _rejected(self._objection or _EARLY_ENDS.get(end) or f"it ended early ({end})")
        if stop_reason is None:
            return _rejected(self._objection or f"it did not ask the model: {result.get('result')}")
        if self._objection and end != "stop_hook_prevented":
            return _rejected(self._objection)
        if stop_reason == "tool_use" and result.get("structured_output") is not None:
            return None
        return unfinished_answer("claude", stop_reason or "no reason given")

    def _error(self, result: Json) -> Failed:
        detail = _detail(result)
        limit = self.rate_limit
        if self.error_kind == "rate_limit" and limit.get("status") == "rejected":
            return failures.failed("claude", FailureKind.QUOTA, detail, limit.get("resetsAt"))
        if self.error_kind == "billing_error":
            return failures.out_of_credit("claude", detail)
        if result.get("stop_reason") == "refusal" or self.error_kind == "max_output_tokens":
            return failures.failed("claude", FailureKind.BAD_REPLY, detail)
        if self.went_unanswered(result):
            return failures.disconnected("claude", detail)
        status = result.get("api_error_status") or _STATUS_OF_ERROR.get(self.error_kind)
        return failures.refused("claude", status, detail)


def start_failure(result: Json) -> Failed:
    detail = _detail(result)
    if _LOST_SESSION in detail:
        return failures.failed("claude", FailureKind.SESSION_LOST, detail)
    return failures.refused("claude", result.get("api_error_status"), detail)


def _detail(result: Json) -> str:
    return str("; ".join(result.get("errors") or ()) or result.get("result") or result["subtype"])


def _rejected(detail: str) -> Failed:
    return failures.failed("claude", FailureKind.REJECTED, detail)
