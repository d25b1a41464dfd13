import subprocess
import sys

SCRIPT = """
import os, subprocess
import grpc  # first, as an import sorter has it
from service_kit.channels import open_channel
channel = open_channel("unix:absent")
assert not [name for name in os.environ if name.startswith("GRPC_") and name != "GRPC_VERBOSITY"]
attempt = grpc.channel_ready_future(channel)
for _ in range(30):
    subprocess.run(["/bin/sh", "-c", ":"], preexec_fn=lambda: None, check=True)
"""


def test_fork_support_is_off_and_children_do_not_inherit_that(tmp_path):
    command, env = [sys.executable, "-c", SCRIPT], {"GRPC_VERBOSITY": "INFO"}
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "fork" not in done.stderr
