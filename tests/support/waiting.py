"""Waiting for a condition instead of sleeping, and ports to wait on."""

import asyncio
import inspect
import random
import socket
import time

PATIENCE_SECONDS = 60
POLL_SECONDS = 0.02


def wait_until(condition, timeout=PATIENCE_SECONDS, what=""):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what or condition}"
        time.sleep(POLL_SECONDS)
    return value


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
    """A loopback port below the ephemeral range, so no client takes it during a restart."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
