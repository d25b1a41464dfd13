"""Why an attempt failed, as far as that decides what happens next."""

from enum import StrEnum


class FailureKind(StrEnum):
    # It has no type, as a script's failure has none. Its text decides about another try.
    OTHER = "other"
    # The provider turned the request down, and nothing says whether another try would help.
    REJECTED = "rejected"
    # The model's reply is unfinished, refused, empty or not in the format that was asked for.
    BAD_REPLY = "bad_reply"
    # The login or key is missing, or is not accepted for this.
    LOGIN = "login"
    # The account has no credit left, and waiting does not help.
    CREDIT = "credit"
    # A subscription's limit is used up until it resets.
    QUOTA = "quota"
    RATE_LIMITED = "rate_limited"
    # The server says that it is overloaded or unavailable, which passes.
    OVERLOADED = "overloaded"
    # Any other fault of the server. The request itself may be the cause.
    SERVER_ERROR = "server_error"
    NETWORK = "network"
    # The agent's program ended in mid-call.
    CRASHED = "crashed"
    # The node did not keep to what it declares: its `output_format`, or `mutates_checkout: false`.
    BROKEN_PROMISE = "broken_promise"
    # The agent no longer has the session that the call was to go on from.
    SESSION_LOST = "session_lost"
