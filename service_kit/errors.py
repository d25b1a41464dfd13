"""Errors that a user can act on. A message names the thing and the way out."""

from collections.abc import Mapping


class RuntallyError(Exception):
    """The base of every expected error. `status` names its gRPC status code."""

    status = "INTERNAL"

    def __init__(self, *args: object, facts: Mapping[str, str] | None = None) -> None:
        super().__init__(*args)
        # Short values that a program needs to act on the error. They travel with it over gRPC.
        self.facts = facts or {}


class InvalidArgument(RuntallyError):
    status = "INVALID_ARGUMENT"


class NotFound(RuntallyError):
    status = "NOT_FOUND"


class AlreadyExists(RuntallyError):
    status = "ALREADY_EXISTS"


class FailedPrecondition(RuntallyError):
    status = "FAILED_PRECONDITION"


class ResourceExhausted(RuntallyError):
    status = "RESOURCE_EXHAUSTED"


class Unavailable(RuntallyError):
    """Something that we depend on is down or full; trying again later may work."""

    status = "UNAVAILABLE"


class DeadlineExceeded(RuntallyError):
    status = "DEADLINE_EXCEEDED"


class Unauthenticated(RuntallyError):
    status = "UNAUTHENTICATED"


class PermissionDenied(RuntallyError):
    status = "PERMISSION_DENIED"
