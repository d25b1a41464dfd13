"""What people touch: the command line, reports, the Python client and embedded mode."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from executor_service.functions.context import CallContext

__all__ = ["CallContext"]


def __getattr__(name: str) -> object:
    """Imports on first use, since every command starts by importing this package."""
    if name != "CallContext":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from executor_service.functions.context import CallContext

    return CallContext
