"""The processes that a node leaves running, and whether they may yet report usage."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from executor_service.processes import USAGE_FILE_VARIABLE

_SCRIPT_BYTES = 1 << 20


def find_leftovers(
    usage_file: Path, pids: list[int], others: Collection[int]
) -> list[psutil.Process]:
    """Those of `pids` that know the usage file's path. `others` are sessions of other nodes."""
    found = []
    for pid in pids:
        with suppress(psutil.Error, OSError):
            if os.getsid(pid) not in others:
                process = psutil.Process(pid)
                texts = [*process.environ().values(), *process.cmdline()]
                if any(str(usage_file) in text for text in texts):
                    found.append(process)
    return found


def names_usage_file(process: psutil.Process, usage_file: Path) -> bool:
    """Whether its command line, or a script or Python module on it, refers to the usage file."""
    try:
        arguments, directory = process.cmdline(), Path(process.cwd())
    except psutil.Error:
        return False
    if any(USAGE_FILE_VARIABLE in each or str(usage_file) in each for each in arguments):
        return True
    modules = [f"{argument.replace('.', '/')}.py" for argument in arguments]
    for name in (*arguments, *modules):
        with suppress(OSError):
            if (directory / name).is_file():
                with (directory / name).open("rb") as script:
                    if USAGE_FILE_VARIABLE.encode() in script.read(_SCRIPT_BYTES):
                        return True
    return False
