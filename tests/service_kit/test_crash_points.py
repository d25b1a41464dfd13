import signal
import subprocess
import sys

import pytest

SCRIPT = """
from service_kit.crash_points import crash_point
for number in range(3):
    crash_point("before")
    print(number, end="", flush=True)
    crash_point("after")
"""


@pytest.mark.parametrize(
    ("asked", "printed", "status"),
    [("", "012", 0), ("before", "", -signal.SIGKILL), ("after:2", "01", -signal.SIGKILL)],
)
def test_the_process_dies_where_asked(asked, printed, status):
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, env={"RUNTALLY_CRASH_AT": asked}, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == (printed, status)
