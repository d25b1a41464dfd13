"""Asks the person at the terminal for a gate's decision."""

import asyncio
import os
import sys
import termios

from runtally.cli.output import tell
from runtally_api.executor.v1.executor_pb2 import RUN_STATUS_PAUSED, Gate, Run

_STDIN = 0
_LONGEST_LINE_BYTES = 65_536


def can_ask(run: Run) -> bool:
    at_gate = run.status == RUN_STATUS_PAUSED and run.HasField("gate")
    return at_gate and os.isatty(_STDIN) and sys.stderr.isatty()


async def ask(gate: Gate) -> tuple[str, str] | None:
    """The decision and a comment, or None to leave the run paused."""
    # What was typed before the question is no answer to it.
    termios.tcflush(_STDIN, termios.TCIFLUSH)
    tell(f"\n{gate.node_id} asks:\n{gate.message}\n")
    while typed := await _read_line(f"Decision ({', '.join(gate.decisions)}; Enter for later): "):
        begun = [one for one in gate.decisions if one.startswith(typed.lower())]
        matches = [typed.lower()] if typed.lower() in begun else begun
        if len(matches) == 1:
            comment = await _read_line(f"Comment to go with {matches[0]} (optional): ")
            return None if comment is None else (matches[0], comment)
        tell(f"That is {'several' if matches else 'none'} of them.")
    return None


async def _read_line(question: str) -> str | None:
    """None at the end of input. The loop runs meanwhile, so embedded services keep their lease."""
    tell(question, end="")
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(_STDIN, typed.set)
    try:
        await typed.wait()
    except asyncio.CancelledError:
        tell("")
        raise
    finally:
        loop.remove_reader(_STDIN)
    if line := os.read(_STDIN, _LONGEST_LINE_BYTES):
        return line.decode(errors="replace").strip()
    tell("")
    return None
