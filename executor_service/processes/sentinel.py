"""The watchdog's own process. It listens to the executor on stdin, and acts when that fails.

Arguments: the mark's name, the executor's session, and the descriptor of the session register.
"""

import os
import select
import sys
import time

# A beat says when the next is due, by the monotonic clock. Its width divides the size of a read.
BEAT = b"%16.3f"
FAREWELL = b"\n"


def main(mark_name: str, executor_session: str, register_fd: str) -> None:
    def act() -> None:
        _end_marked(mark_name, int(executor_session), int(register_fd))

    allowed = None
    while True:
        if not select.select([0], [], [], allowed)[0]:
            # A frozen executor may wake and take new runs, so the watch goes on.
            act()
        heard = os.read(0, 4096)
        if FAREWELL in heard:
            return
        if not heard:
            act()
            return
        allowed = max(0.0, float(heard.split()[-1]) - time.monotonic())


def _end_marked(mark_name: str, executor_session: int, register_fd: int) -> None:
    import re

    from executor_service.processes.ending import POLL_SECONDS, TreeEnding
    from executor_service.processes.table import read_table

    register = os.pread(register_fd, os.fstat(register_fd).st_size, 0)
    sessions = [match.start() for match in re.finditer(b"\1", register)]
    table = read_table()
    # Fixed now, so that what a woken executor starts meanwhile is spared.
    marks = [mark for mark in table.marked if mark[0] == mark_name]
    ending = TreeEnding(marks, executor_session, sessions=sessions)
    while not ending.advance(table):
        time.sleep(POLL_SECONDS)
        table = read_table()


if __name__ == "__main__":
    main(*sys.argv[1:])
