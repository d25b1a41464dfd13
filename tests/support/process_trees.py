"""Real process trees whose members each try another way to be missed."""

import shlex
import sys
from contextlib import suppress

import psutil

_NEW_SESSION = "import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])"
SETSID = shlex.join([sys.executable, "-Sc", _NEW_SESSION, "/bin/sh"])
_STAY = "-c 'echo $$ >> pids; exec /bin/sleep 300'"
_MEMBERS = [
    f"sh {_STAY} &",
    f"(trap '' TERM; sh {_STAY}) &",
    f"{SETSID} {_STAY} &",
    f"({SETSID} {_STAY} &)",
    f"env -i {SETSID} {_STAY} &",
    f"(env -i /bin/sh {_STAY} &)",
]
# Each member adds its pid to the file `pids` in the working directory.
AWKWARD_TREE = "\n".join([*_MEMBERS, "echo $$ >> pids", "wait"])
AWKWARD_TREE_SIZE = len(_MEMBERS) + 1


def members(directory, count):
    """The processes that have written their pids, once there are `count` of them."""
    file = directory / "pids"
    pids = file.read_text().split() if file.exists() else []
    return [psutil.Process(int(pid)) for pid in pids] if len(pids) >= count else []


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
