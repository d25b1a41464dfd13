"""Why an attempt failed, as far as that decides what happens next."""

from enum import StrEnum


class FailureKind(StrEnum):
    # Nothing says whether another try would help.
    OTHER = "other"
    # The login or key is missing, or is not accepted for this.
    LOGIN = "login"
    # The account has no credit left, and waiting does not help.
    CREDIT = "credit"
    # A subscription's limit is used up until it resets.
    QUOTA = "quota"
    RATE_LIMITED = "rate_limited"
    # The server is overloaded or has failed.
    OVERLOADED = "overloaded"
    NETWORK = "network"
    # The agent's program ended in mid-call.
    CRASHED = "crashed"
    # The agent no longer has the session that the call was to go on from.
    SESSION_LOST = "session_lost"
