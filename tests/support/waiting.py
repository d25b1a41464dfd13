"""Waiting for a condition instead of sleeping, and ports to wait on."""

import asyncio
import inspect
import socket
import time
from contextlib import ExitStack

PATIENCE_SECONDS = 60
POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 0.5
# Below the ephemeral range, so no client takes a server's port during a restart.
_PORT_BLOCKS = range(10_000, 32_000, 200)


def wait_until(condition, timeout=PATIENCE_SECONDS, what=""):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + timeout
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < deadline, f"waited {timeout} s for {what or condition}"
        # A costly condition, such as one that runs a command, must not keep a core busy.
        time.sleep(min(POLL_SECONDS + 3 * (now - asked), _LONGEST_POLL_SECONDS))


async def eventually(condition, timeout=PATIENCE_SECONDS, what=""):
    """`wait_until` for async tests. The condition may be sync or async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < deadline, f"waited {timeout} s for {what or condition}"
        await asyncio.sleep(POLL_SECONDS)


def free_port():
    """A loopback port that no test process is given again, since it may lie unbound for long."""
    return next(_ports)


def _unused_ports():
    """A process claims a block of TCP ports by holding the UDP port of the block's first number."""
    with ExitStack() as claims:
        for first in _PORT_BLOCKS:
            if _binds(claims.enter_context(socket.socket(type=socket.SOCK_DGRAM)), first):
                yield from filter(_is_free, range(first, first + _PORT_BLOCKS.step))


def _is_free(port):
    with socket.socket() as probe:
        return _binds(probe, port)


def _binds(end, port):
    try:
        end.bind(("127.0.0.1", port))
    except OSError:
        return False
    return True


_ports = _unused_ports()
