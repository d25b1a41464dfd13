import subprocess
import sys

# With fork support on, gRPC notes each fork that happens while a server's thread is busy.
SCRIPT = """
import concurrent.futures, os, subprocess
import grpc  # first, as an import sorter has it
from service_kit.channels import open_channel
from service_kit.grpc_setup import use_grpc_settings
use_grpc_settings()
channel = open_channel("unix:socket")
print("GRPC_ENABLE_FORK_SUPPORT" in os.environ)
server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
server.add_insecure_port("unix:socket")
server.start()
grpc.channel_ready_future(channel).result()
for _ in range(10):
    subprocess.run(["/bin/sh", "-c", ":"], preexec_fn=lambda: None)
"""


def run(folder, **env):
    command, env = [sys.executable, "-c", SCRIPT], {"GRPC_VERBOSITY": "INFO", **env}
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, check=True)
    return {"inherited": done.stdout == "True\n", "fork support": "fork()" in done.stderr}


def test_fork_support_is_off_and_children_do_not_inherit_that(tmp_path):
    assert run(tmp_path) == {"inherited": False, "fork support": False}


def test_the_users_own_setting_is_kept(tmp_path):
    assert run(tmp_path, GRPC_ENABLE_FORK_SUPPORT="1") == {"inherited": True, "fork support": True}
