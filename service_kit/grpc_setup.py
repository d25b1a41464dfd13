"""Settings that gRPC takes only from the environment, once, as it makes its first object.

Only our own commands set them; a program that uses the library keeps its environment. They are
taken out again once gRPC has read them, so that a node's own gRPC programs keep their defaults.
"""

import os

_SETTINGS = {
    # With fork support on, child processes die at random.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    # Its core writes to stderr, in a format of its own, what we report as errors anyway.
    "GRPC_VERBOSITY": "NONE",
}
_ours: list[str] = []


def use_grpc_settings() -> None:
    """Call this before gRPC is first used."""
    for name in _SETTINGS.keys() - os.environ.keys():
        os.environ[name] = _SETTINGS[name]
        _ours.append(name)


def forget_grpc_settings() -> None:
    """Call this after making a channel or a server."""
    while _ours:
        os.environ.pop(_ours.pop(), None)
