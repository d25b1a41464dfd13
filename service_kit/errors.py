"""Errors that a user can act on. A message names the thing and the way out."""


class RuntallyError(Exception):
    """The base of every expected error. `status` names its gRPC status code."""

    status = "INTERNAL"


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
