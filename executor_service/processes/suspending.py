"""Stopping the processes of every node for as long as the command is suspended."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from executor_service.processes.ending import send_signals
from executor_service.processes.programs import may_start, running_sessions
from executor_service.processes.table import read_table
from executor_service.processes.watchdog import mark_names

# A process may fork between being listed and being stopped, so the table is read again.
_MOST_ROUNDS = 20


@contextmanager
def nodes_suspended() -> Iterator[None]:
    """Blocks. Most of them are in sessions of their own, which the terminal's Ctrl-Z misses."""
    stopped: list[psutil.Process] = []
    may_start.clear()
    try:
        for _ in range(_MOST_ROUNDS):
            table, names = read_table(), mark_names()
            marks = [mark for mark in table.marked if mark[0] in names]
            tree = table.tree(marks, stopped, running_sessions(), os.getsid(0))
            known = set(stopped)
            new = [entry.process for entry in tree if entry.process not in known]
            if not new:
                break
            send_signals(new, signal.SIGSTOP)
            stopped += new
        yield
    finally:
        # Children first, so that no parent finds one of them stopped.
        send_signals(reversed(stopped), signal.SIGCONT)
        may_start.set()
