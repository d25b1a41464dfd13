"""Named places where a test can kill the process.

RUNTALLY_CRASH_AT=NAME kills it on reaching that point, and NAME:3 on reaching it the third time.
"""

import os
import signal

_name, _, _count = os.environ.get("RUNTALLY_CRASH_AT", "").partition(":")
_passes_left = int(_count) if _count.isdecimal() else 1


def crash_point(name: str) -> None:
    global _passes_left
    if name == _name:
        _passes_left -= 1
        if _passes_left <= 0:
            os.kill(os.getpid(), signal.SIGKILL)
