"""Access to the two real services. The list of RPCs comes from their descriptors."""

import re

import grpc
import pytest

from runtally_api.accounting.v1 import accounting_pb2
from runtally_api.executor.v1 import executor_pb2
from tests.support.waiting import free_port

SERVICES = {
    "accounting": accounting_pb2.DESCRIPTOR.services_by_name["AccountingService"],
    "executor": executor_pb2.DESCRIPTOR.services_by_name["ExecutorService"],
}
ROLES = ["read", "write", "operate"]
REFUSALS = {grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED}


def role_needed(method):
    """Stated apart from the servers' own tables. Whatever is not known to be harmless, operates."""
    if re.match("Get|BatchGet|List|Read|Watch", method):
        return "read"
    return (
        "write"
        if method in {"RecordEvents", "CheckBudget", "FindLostEvents", "PruneOutputs"}
        else "operate"
    )


def status_of(channel, method, token):
    """Every kind of RPC is a stream on the wire, and no bytes are an empty request."""
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    metadata = [("authorization", f"Bearer {token}")] if token else []
    try:
        # Only its first answer, since a feed has no end.
        answers = call(iter([b""]), metadata=metadata, timeout=60)
        next(answers, None)
        answers.cancel()
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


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


def test_every_rpc_refuses_a_missing_token_a_wrong_one_and_too_low_a_role(servers):
    for name, service in SERVICES.items():
        with grpc.insecure_channel(servers[name].address) as channel:
            for method in service.methods:
                for token in ("", "wrong-token"):
                    status = status_of(channel, method, token)
                    assert status == grpc.StatusCode.UNAUTHENTICATED, method.name
                for rank, role in enumerate(ROLES):
                    status = status_of(channel, method, f"{role}-token")
                    if rank < ROLES.index(role_needed(method.name)):
                        assert status == grpc.StatusCode.PERMISSION_DENIED, (method.name, role)
                    else:
                        assert status not in {*REFUSALS, grpc.StatusCode.INTERNAL}, method.name


def test_an_executor_needs_only_the_write_role_on_accounting(cli, servers):
    cli.env |= {f"RUNTALLY_{name.upper()}": server.address for name, server in servers.items()}
    cli.env["RUNTALLY_TOKEN"] = "operate-token"
    cli.workflow("one", "nodes: [{id: a, bash: echo hello}]")
    run_id = cli.json("run", "one", "--max-cost", "1")["run_id"]
    cli("prune", "--older-than", "0")
    run = cli.json("show", run_id, env={"RUNTALLY_TOKEN": "read-token"})
    assert (run["status"], run["nodes"]["a"]["output_pruned"]) == ("completed", True)
