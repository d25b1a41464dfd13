"""Access to the two real services. tests/acceptance/test_callers.py covers each RPC and role."""

import pytest

from tests.support.waiting import free_port

SERVICES = ["accounting", "executor"]
ROLES = ["read", "write", "operate"]


@pytest.fixture
def servers(cli):
    tokens = cli.write("tokens", "".join(f"{role}-token {role}\n" for role in ROLES))
    options = ["--accepted-tokens-file", tokens]
    env = {"RUNTALLY_TOKEN": "write-token"}
    started = {}
    for name in SERVICES:
        status_port = free_port()
        server = cli.server(name, *options, "--status-listen", status_port, env=env).start()
        started[name], server.status_port = server, status_port
        options += ["--accounting", server.address]
    return started


def test_an_executor_needs_only_the_write_role_on_accounting(cli, servers):
    cli.env |= {f"RUNTALLY_{name.upper()}": server.address for name, server in servers.items()}
    cli.env["RUNTALLY_TOKEN"] = "operate-token"
    cli.workflow("one", "nodes: [{id: a, bash: echo hello}]")
    run_id = cli.json("run", "one", "--max-cost", "1")["run_id"]
    cli("prune", "--older-than", "0")
    run = cli.json("show", run_id, env={"RUNTALLY_TOKEN": "read-token"})
    assert (run["status"], run["nodes"]["a"]["output_pruned"]) == ("completed", True)
