"""Settings that gRPC takes only from the environment, once, as it makes its first object.

Importing `service_kit` sets them. They are taken out again once gRPC has read them, so that a
node's own gRPC programs keep their defaults.
"""

import os

_SETTINGS = {
    # With fork support on, child processes die at random.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # Its core writes to stderr, in a format of its own, what we report as errors anyway.
    "GRPC_VERBOSITY": "NONE",
}
_ours = {name: value for name, value in _SETTINGS.items() if name not in os.environ}
os.environ.update(_ours)


def forget_grpc_settings() -> None:
    """Call this after making a channel or a server."""
    while _ours:
        os.environ.pop(_ours.popitem()[0], None)
