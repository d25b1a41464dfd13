"""The real agents, set up as docs/telemetry.md says, and a call that arrives by three routes."""

import itertools
import json
from pathlib import Path

import claude_agent_sdk
import codex_cli_bin
import grpc
import pytest

from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from tests.support.cli import TOKEN
from tests.support.ledger import open_ledger
from tests.support.telemetry import point_agents_at
from tests.support.waiting import free_port

CLAUDE = Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude"


@pytest.fixture
def accounting(cli):
    address = f"127.0.0.1:{free_port()}"
    point_agents_at(cli.env, f"http://{address}", TOKEN)
    cli.env["RUNTALLY_OTLP_LISTEN"] = address
    return cli.serve()[0]


def prompt(tag, script):
    return f"[[model tag={tag} in=1000 out=50 cache_read=200 cache_write=30 {script}]]"


def spend(cli, key):
    usages = {row["key"]: row["usage"] for row in cli.json("spend", "--by", key)["rows"]}
    return {
        name: (usage["input_tokens"], usage["output_tokens"], usage["complete"])
        for name, usage in usages.items()
    }


def events_by_route(cli, accounting):
    run_ids = {*spend(cli, "run"), *(f"session:{name}" for name in spend(cli, "session"))}
    routes = {"executor": [], "log": [], "telemetry": []}
    token = [("authorization", f"Bearer {TOKEN}")]
    with grpc.insecure_channel(accounting.address) as channel:
        stub = AccountingServiceStub(channel)
        for run_id in sorted(run_ids):
            listed = stub.ListEvents(pb.ListEventsRequest(run_id=run_id), metadata=token)
            for event in (stored.event for stored in listed.events):
                route = "executor"
                if event.HasField("session_observed"):
                    route = "telemetry" if event.session_observed.telemetry else "log"
                    event.run_id, event.invocation, event.sequence = "", 0, 0
                routes[route].append(event)
    return routes


def test_the_agents_telemetry_matches_the_bill(cli, accounting, model_server):
    script = "subagent=1 cut=2 fail=500 fail_times=1"
    # Spans and metrics repeat the same usage.
    more = {f"OTEL_{signal}_EXPORTER": "otlp" for signal in ("TRACES", "METRICS")}
    more["CLAUDE_CODE_ENHANCED_TELEMETRY_BETA"] = "1"
    codex = [codex_cli_bin.bundled_codex_path(), "exec", "--skip-git-repo-check"]
    agents = [
        cli.spawn("-p", prompt("claude", script), program=[CLAUDE], env=more),
        cli.spawn(prompt("codex", script), program=codex),
    ]
    for agent in agents:
        agent.finish()

    assert spend(cli, "source") == {
        "claude-code": (*model_server.reported("claude"), False),
        "codex": (*model_server.reported("codex"), False),
    }
    stored = str(events_by_route(cli, accounting)["telemetry"])
    assert "response_id" in stored and "[[model" not in stored


async def test_a_workflows_calls_count_once_in_every_order(cli, accounting, model_server, tmp_path):
    script = "tools=1 subagent=1"
    nodes = [
        {"id": provider, "provider": provider, "prompt": prompt(provider, script)}
        for provider in ("claude", "codex")
    ]
    cli.workflow("both", f"nodes: {json.dumps(nodes)}")
    cli("run", "both", "--directory", cli.project)
    for agent in ("claude", "codex"):
        cli("import", agent)
    bill = {name: (*model_server.billed(name), True) for name in ("claude", "codex")}
    assert spend(cli, "node") == bill
    cli("ledger", "verify")
    assert all(model_server.requests(f"{name}.sub") for name in bill)

    routes = events_by_route(cli, accounting)
    expected = "{}/{}".format(*model_server.billed())
    for order in itertools.permutations(routes):
        database = f"sqlite:///{tmp_path / '-'.join(order)}.db"
        async with open_ledger(database, None) as ledger:
            # Each route alone has the whole bill, so the total must never move.
            for route in order:
                await ledger.send(*routes[route])
                by_month = await ledger.spend("month")
                assert [total.split()[0] for total in by_month.values()] == [expected], (
                    order,
                    route,
                )
            assert list(await ledger.spend("source")) == ["runtally"], order
