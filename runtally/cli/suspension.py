"""Ctrl-Z: the nodes stop with the command, and it holds no database lock while it is stopped."""

import signal
import sys
import threading
from contextlib import ExitStack

from service_kit.write_gate import writes_paused


def handle_ctrl_z() -> None:
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, _Suspension().on_signal)


class _Suspension:
    """A thread gets ready, and then signals again to have the process stopped.

    The handler cannot get ready itself: it may have interrupted the work that it would wait for.
    """

    def __init__(self) -> None:
        self._under_way = self._ready = False
        self._continued = threading.Event()

    def on_signal(self, _number: int, _frame: object) -> None:
        if self._ready:
            self._ready = False
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, self.on_signal)
            self._continued.set()
        elif not self._under_way:
            self._under_way = True
            threading.Thread(target=self._suspend, name="runtally-suspend", daemon=True).start()

    def _suspend(self) -> None:
        self._continued.clear()
        try:
            with writes_paused(), ExitStack() as held:
                # A command that has not loaded this has no nodes.
                if "executor_service.processes.watchdog" in sys.modules:
                    from executor_service.processes.suspending import nodes_suspended

                    held.enter_context(nodes_suspended())
                self._ready = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTSTP)
                self._continued.wait()
        finally:
            self._under_way = False
