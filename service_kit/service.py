"""What a service hands to the server that hosts it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from google.protobuf.descriptor import ServiceDescriptor

from service_kit.callers import Caller, Roles

if TYPE_CHECKING:
    from starlette.types import ASGIApp


# Given a request's headers, raises RuntallyError unless its token has one of the roles.
CheckAccess = Callable[[Mapping[str, str], Roles], Caller]


@dataclass(frozen=True)
class Service:
    descriptor: ServiceDescriptor
    # Has an async method `(request, caller)` for each RPC, which may raise RuntallyError.
    servicer: object
    # The roles that may call each RPC, by method name.
    roles: Mapping[str, Roles]
    # Raises RuntallyError while the service cannot do its job.
    check_ready: Callable[[], Awaitable[None]]
    # Winds work down within the given seconds. RPCs are still served meanwhile.
    drain: Callable[[float], Awaitable[None]] | None = None
    # Its methods are given each request as bytes, to check and parse off the event loop.
    raw_requests: bool = False
    # More gRPC services, which a server puts on the same port.
    companions: Sequence["Service"] = ()
    # Makes what a server with an HTTP port serves there. It must check each caller's access.
    http_app: "Callable[[CheckAccess], ASGIApp] | None" = None
