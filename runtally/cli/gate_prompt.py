"""Asks the person at the terminal for a gate's decision."""

import asyncio
import os
import sys
import termios

from runtally.cli.endings import question_lines, takes_only_text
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
    tell("\n".join(["", *question_lines(gate), ""]))
    if takes_only_text(gate):
        text = await _read_line("Your answer, with which the run goes on (Enter for later): ")
        return (gate.decisions[0], text) if text else None
    title = "Decisions, one or more" if gate.several else "Decision"
    while typed := await _read_line(f"{title} ({', '.join(gate.decisions)}; Enter for later): "):
        words = typed.replace(",", " ").split() if gate.several else []
        matches = {word: _matches(gate, word.lower()) for word in words or [typed]}
        unclear = [word for word, found in matches.items() if len(found) != 1]
        if not unclear:
            decision = ",".join(dict.fromkeys(found[0] for found in matches.values()))
            comment = await _read_line(f"Comment to go with {decision} (optional): ")
            return None if comment is None else (decision, comment)
        tell(f"{unclear[0]!r} is {'several' if matches[unclear[0]] else 'none'} of them.")
    return None


def _matches(gate: Gate, start: str) -> list[str]:
    begun = [one for one in gate.decisions if one.startswith(start)]
    return [start] if start in begun else begun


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
