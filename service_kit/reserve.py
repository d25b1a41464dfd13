"""A file that holds some disk space back, because pruning must write before it can free any."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from service_kit.errors import FailedPrecondition
from service_kit.home import create_private_file

_NAME = "reserve"
_BYTES = 2 * 1024 * 1024


def keep(folder: Path) -> None:
    """Make the file, if it is missing and the disk has room to spare."""
    path = folder / _NAME
    with suppress(OSError, FailedPrecondition):
        if not path.exists() and shutil.disk_usage(folder).free > 2 * _BYTES:
            # Random, since a file system that compresses would hold nothing back for zeros.
            create_private_file(path, os.urandom(_BYTES))


def release(folder: Path) -> None:
    (folder / _NAME).unlink(missing_ok=True)
