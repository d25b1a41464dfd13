"""Agent programs and model APIs behind one interface. Importing this loads no SDK."""

from executor_service.providers.calls import call
from executor_service.providers.registry import (
    PROVIDERS,
    Provider,
    Tier,
    check_available,
    find_login,
    get_provider,
)
from executor_service.providers.request import EFFORTS, HOOK_EVENTS, AgentOptions, Hook, Request

__all__ = [
    "EFFORTS",
    "HOOK_EVENTS",
    "PROVIDERS",
    "AgentOptions",
    "Hook",
    "Provider",
    "Request",
    "Tier",
    "call",
    "check_available",
    "find_login",
    "get_provider",
]
