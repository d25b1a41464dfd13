"""What a service hands to the server that hosts it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from google.protobuf.descriptor import ServiceDescriptor


class Role(StrEnum):
    READ = "read"
    WRITE = "write"
    OPERATE = "operate"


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
