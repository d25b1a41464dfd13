"""A full disk gives a clear error, and nothing that was acknowledged is lost."""

import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import grpc
import pytest

from runtally_api.accounting.v1.accounting_pb2 import RecordEventsRequest
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.accounting.v1.events_pb2 import Event
from service_kit.channels import open_channel
from tests.support.cli import RUNTALLY, TOKEN
from tests.support.runs import bash, figures, once, spend, tally, times, write_workflow

WAIT = 'until [ -e "$HOME/released" ]; do sleep 0.05; done'


class SmallDisk:
    """A tmpfs in a mount namespace, in which the commands of `cli` then run."""

    def __init__(self, cli, path):
        self.path = path
        path.mkdir()
        mount = f"mount -t tmpfs -o size=8m,mode=700 disk {shlex.quote(str(path))}"
        script = f"{mount} && echo mounted >&2 && exec sleep infinity"
        keeper = cli.spawn("--map-root-user", "--mount", "sh", "-c", script, program=["unshare"])
        keeper.wait_for("mounted")
        pid = keeper.popen.pid
        self._inside = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        cli.spawn = partial(cli.spawn, program=[*self._inside, "env", "-C", cli.project, *RUNTALLY])
        self.fill_command = f"cat /dev/zero >> {shlex.quote(str(path / 'filler'))} || true"

    def fill(self):
        self._run("sh", "-c", self.fill_command)

    def free(self):
        self._run("rm", self.path / "filler")

    def _run(self, *command):
        subprocess.run([*self._inside, *command], check=True, capture_output=True)


@pytest.fixture
def disk(cli, tmp_path):
    if sys.platform != "linux" or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this machine allows no mount namespace for a small disk")
    return SmallDisk(cli, tmp_path / "disk")


def write_steps(cli, middle):
    write_workflow(
        cli,
        "w",
        bash("a", spend(40, 4), tally("a")),
        bash("b", spend(50, 5), tally("b"), middle, depends_on=["a"]),
        bash("c", spend(10, 1), tally("c"), depends_on=["b"]),
    )


def test_an_embedded_run_says_that_the_disk_is_full_and_resumes_once_it_is_not(cli, disk):
    cli.env["RUNTALLY_HOME"] = str(disk.path / "home")
    write_steps(cli, once("b", disk.fill_command))
    stuck = cli("run", "w", status=None)
    assert stuck.status and "disk" in stuck.stderr and "full" in stuck.stderr
    assert times(cli, "c") == 0

    disk.free()
    done = cli.json("resume", "last")
    assert figures(done["usage"]) == (150, 15, False)
    assert figures(done["completed_usage"]) == (100, 10, True)
    assert [times(cli, name) for name in "abc"] == [1, 2, 1]

    disk.fill()
    refused = cli("run", "w", status=None)
    assert refused.status and ("full" in refused.stderr or "No space left" in refused.stderr)
    assert times(cli, "a") == 1
    disk.free()
    assert figures(cli.json("show", "last")["usage"]) == (150, 15, False)


@pytest.mark.parametrize("cramped", ["executor", "accounting"])
def test_a_served_run_waits_for_room_and_ends_with_exact_totals(cli, disk, wait_until, cramped):
    on_disk = {cramped: ["--db", f"sqlite:///{disk.path}/state.db"]}
    accounting = cli.server("accounting", *on_disk.get("accounting", [])).start(wait=False)
    arguments = ["--accounting", accounting.address, "--lease-seconds", 3600]
    executor = cli.server("executor", *arguments, *on_disk.get("executor", [])).start()
    accounting.wait_until_listening()
    cli.env |= {
        "RUNTALLY_TOKEN": TOKEN,
        "RUNTALLY_ACCOUNTING": accounting.address,
        "RUNTALLY_EXECUTOR": executor.address,
    }
    write_steps(cli, WAIT)
    run = cli.spawn("run", "w", "--json")
    wait_until(lambda: times(cli, "b"))

    disk.fill()
    Path(cli.env["HOME"], "released").touch()
    executor.process.wait_for("is full")
    run.wait_for("is full")
    if cramped == "accounting":
        with open_channel(accounting.address, token=TOKEN) as channel:
            event = Event(run_id="r", invocation=1, sequence=1, node_id="a", node_completed={})
            requests = iter([RecordEventsRequest(events=[event])])
            with pytest.raises(grpc.RpcError, match="is full"):
                list(AccountingServiceStub(channel).RecordEvents(requests))
        accounting.kill()
        disk.free()
        accounting.start()
    else:
        assert times(cli, "c") == 0
        disk.free()

    assert figures(run.finish(0).json["metadata"]["usage"]) == (100, 10, True)
    assert [times(cli, name) for name in "abc"] == [1, 1, 1]


def test_runs_can_be_listed_shown_and_pruned_on_a_full_disk(cli, disk):
    cli.env |= {"RUNTALLY_HOME": str(disk.path / "home"), "TMPDIR": str(disk.path)}
    write_workflow(cli, "w", bash("a", spend(40, 4), "yes | head -c 500000"))
    cli("run", "w")
    disk.fill()
    for listing in [cli.spawn("runs", "--json") for _ in range(2)]:
        assert [run["status"] for run in listing.finish().json] == ["completed"]
    assert figures(cli.json("show", "last")["usage"]) == (40, 4, True)
    assert cli.json("prune", "--older-than", 0)["pruned_runs"] == 1
    assert figures(cli.json("run", "w")["usage"]) == (40, 4, True)
