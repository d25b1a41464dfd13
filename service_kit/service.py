"""What a service hands to the server that hosts it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from google.protobuf.descriptor import ServiceDescriptor

if TYPE_CHECKING:
    from starlette.types import ASGIApp


class Role(StrEnum):
    READ = "read"
    WRITE = "write"
    OPERATE = "operate"


# Given an Authorization header, raises RuntallyError unless its token has the role.
CheckAccess = Callable[[str, Role], None]


@dataclass(frozen=True)
class Service:
    descriptor: ServiceDescriptor
    # Has an async method `(request, context)` for each RPC, which may raise RuntallyError.
    servicer: object
    # The role that each RPC needs, by method name.
    roles: Mapping[str, Role]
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
