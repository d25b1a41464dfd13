"""Opens a file in a folder that nodes can write to."""

import os
import stat
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path


def open_node_file(run_folder: Path, file: Path) -> BufferedReader | None:
    """None unless it is a plain file, reached through no link from `run_folder` on.

    A node may point a link at any file of the executor, and may do so while this runs.
    """
    with ExitStack() as folders:
        try:
            descriptor = os.open(run_folder.parent, os.O_RDONLY)
            for name in file.relative_to(run_folder.parent).parts:
                folders.callback(os.close, descriptor)
                # Opening a pipe would otherwise wait for its writer.
                flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                descriptor = os.open(name, flags, dir_fd=descriptor)
        except OSError:
            return None
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return open(descriptor, "rb")
    os.close(descriptor)
    return None
