import json
import stat
import sys


def test_commands_share_a_new_home_at_an_awkward_path(cli, tmp_path):
    home = tmp_path / "état de run?x=1 100%" / ("long" * 30)
    temporary = tmp_path / ("t" * 120)
    temporary.mkdir()
    cli.env |= {"RUNTALLY_HOME": str(home), "TMPDIR": str(temporary)}
    cli.workflow("w", "mutates_checkout: false\nnodes: [{id: a, bash: 'true'}]")
    for process in [cli.spawn("run", "w") for _ in range(3)]:
        process.finish()
    assert [run["status"] for run in cli.json("runs")] == ["completed"] * 3
    for path in (home, home / "executor.db", home / "accounting.db"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


HOST = """
import gc, os, sys
before = dict(os.environ), gc.get_threshold(), gc.get_freeze_count()
from runtally.client import Client
with Client() as client:
    client.start("w", wait=True)
    assert (dict(os.environ), gc.get_threshold(), gc.get_freeze_count()) == before
"""


def test_a_host_program_keeps_its_environment_and_its_secrets_reach_no_node(cli):
    nodes = [{"id": f"n{n}", "bash": 'echo "[$RUNTALLY_TOKEN]" >> seen'} for n in range(20)]
    cli.workflow("w", f"mutates_checkout: false\nnodes: {json.dumps(nodes)}")
    secret = {"RUNTALLY_TOKEN": "a-secret-token"}
    assert cli.spawn("-c", HOST, program=[sys.executable], env=secret).finish().stderr == ""
    assert (cli.project / "seen").read_text().split() == ["[]"] * 20
