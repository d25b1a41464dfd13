"""What the process's exit status means."""

from service_kit.errors import RuntallyError

OK = 0
FAILED = 1
BAD_USAGE = 2
PAUSED = 3
INTERRUPTED = 130
BROKEN_PIPE = 141

_BY_RUN_STATUS = {"failed": FAILED, "cancelled": FAILED, "paused": PAUSED}
# The same command may get past these later. All other errors need a different command.
_NOT_THE_CALLERS = {"UNAVAILABLE", "RESOURCE_EXHAUSTED", "INTERNAL"}


def of_run(status: str, outcome: str) -> int:
    return _BY_RUN_STATUS.get(status, FAILED if outcome == "failed" else OK)


def of_error(error: RuntallyError) -> int:
    return FAILED if error.status in _NOT_THE_CALLERS else BAD_USAGE
