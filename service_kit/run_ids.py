"""The ids of an executor's runs: 32 hex digits, of which the last 8 are a checksum of the rest.

A caller learns such an id before accounting does. The checksum tells accounting that the run is an
executor's, so that the caller cannot begin it and have the executor's events refused.
"""

import os
from zlib import crc32


def new_run_id() -> str:
    return with_checksum(os.urandom(12).hex())


def with_checksum(digits: str) -> str:
    return f"{digits[:24]}{crc32(digits[:24].encode()):08x}"


def is_executors(run_id: str) -> bool:
    return run_id == with_checksum(run_id)
