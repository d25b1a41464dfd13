"""Real server processes: grpcurl, crashes, several writers, and what a start imports."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest

from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from service_kit.channels import open_aio_channel
from service_kit.errors import Unavailable
from tests.support.ledger import Ledger, Script, cents, figures, open_ledger
from tests.support.servers import ServerProcess

TOKEN = "a-token-for-these-tests-only"
SERVICE = "runtally_api.accounting.v1.AccountingService"


@pytest.fixture
def start_server(prices_file):
    def start(database_url, **variables):
        command = [sys.executable, "-m", "runtally", "serve", "accounting", "--db", database_url]
        command += ["--listen", "127.0.0.1:0", "--status-listen", "127.0.0.1:0"]
        env = {**os.environ, "RUNTALLY_TOKEN": TOKEN, **variables}
        return ServerProcess([*command, "--prices", prices_file], env)

    return start


@asynccontextmanager
async def connect(server):
    async with open_aio_channel(server.address, token=TOKEN) as channel:
        yield Ledger(AccountingServiceStub(channel))


def test_bad_counts_sent_through_grpcurl(start_server, grpcurl, tmp_path):
    bad = ["NaN", "Infinity", "-Infinity", -1, 1.5, 1e300, 2**53 + 2, None]
    good = {"model": "claude-sonnet-4-6", "input_tokens": 40, "output_tokens": 4}
    cases = [(leg, count) for leg in ("input_tokens", "output_tokens") for count in bad]

    def event(run_id, sequence, **end):
        about = {"run_id": run_id, "invocation": 1, "sequence": sequence}
        return about | {"node_id": f"n{sequence}", "node_completed": {"output": "plan", **end}}

    events = [event("absent", 1), {"run_id": "no-payload"}]
    for number, (leg, count) in enumerate(cases):
        wrong = {key: value for key, value in (good | {leg: count}).items() if value is not None}
        events += [
            event(f"r{number}", 1, usage=wrong),
            event(f"r{number}", 2, usage=good),
        ]

    with start_server(f"sqlite:///{tmp_path / 'ledger.db'}") as server:

        def call(method, *requests):
            return grpcurl.call(server.address, f"{SERVICE}/{method}", *requests, token=TOKEN)

        first, again = call("RecordEvents", {"events": events}, {"events": events})
        for answer, verdict in ((first, "VERDICT_STORED"), (again, "VERDICT_DUPLICATE")):
            assert answer["verdicts"] == [verdict, "VERDICT_INVALID", *[verdict] * 2 * len(cases)]

        warnings = server.logged("usage_left_out")
        for number, ((leg, _), warning) in enumerate(zip(cases, warnings, strict=True)):
            assert (warning["run_id"], warning["node_id"]) == (f"r{number}", "n1")
            assert leg in warning["reason"]
            (snapshot,) = call("GetResumeSnapshot", {"run_id": f"r{number}"})
            assert [node["output"] for node in snapshot["nodes"]] == ["plan", "plan"]
            assert list(snapshot["usage"].values()) == ["40", "4", "0.00018", False, False]
        assert call("GetRunUsage", {"run_id": "absent"})[0]["usage"]["complete"] is True

        lines = server.get("/metrics")[1].splitlines()
    assert {
        'runtally_tokens_total{leg="input",model="claude-sonnet-4-6"} 640.0',
        'runtally_tokens_total{leg="output",model="claude-sonnet-4-6"} 64.0',
        'runtally_cost_usd_total{model="claude-sonnet-4-6"} 0.00288',
        "runtally_usage_rejected_total 16.0",
        'runtally_events_total{verdict="stored"} 33.0',
        'runtally_events_total{verdict="duplicate"} 33.0',
        'runtally_events_total{verdict="invalid"} 2.0',
    } <= set(lines)


@pytest.mark.parametrize(
    ("point", "stored_batches"),
    [("before_commit", 2), ("after_commit", 3), ("before_ack", 3), ("after_ack", 3)],
)
async def test_a_crash_loses_nothing_and_doubles_nothing(
    start_server, database_url, prices_file, point, stored_batches
):
    script = Script()
    for number in range(50):
        script.complete(f"n{number}", cents(2))
    batches = [script.events[n : n + 11] for n in range(0, 51, 11)]

    acknowledged = 0
    with start_server(database_url, RUNTALLY_CRASH_AT=f"accounting_{point}:3") as server:
        async with connect(server) as ledger:
            with suppress(Unavailable):
                for batch in batches:
                    await ledger.send(*batch)
                    acknowledged += 1
        assert server.process.wait(60) == -signal.SIGKILL

    async with open_ledger(database_url, prices_file) as ledger:
        answers = await ledger.send_batches(batches)
        kept = [set(answer.verdicts) == {pb.VERDICT_DUPLICATE} for answer in answers]
        assert kept == [True] * stored_batches + [False] * (5 - stored_batches)
        assert acknowledged <= stored_batches
        assert await ledger.total() == figures((await ledger.ask("GetSpend")).total) == "100/0 $1"


async def test_processes_that_write_the_same_runs_at_once(start_server, database_url):
    scripts = [Script(f"r{number}", labels={"team": "red"}) for number in range(5)]
    for script in scripts:
        for number in range(40):
            script.call(f"n{number}", cents(1))
    rounds = [list(events) for events in zip(*(script.events for script in scripts), strict=True)]

    async def write(server, batches):
        async with connect(server) as ledger:
            answers = [await ledger.send(*batch) for batch in batches]
            stored = sum(list(answer.verdicts).count(pb.VERDICT_STORED) for answer in answers)
            return stored, await ledger.spend("label:team")

    orders = [rounds, [batch[::-1] for batch in rounds], rounds[::-1]]
    with ExitStack() as stack:
        starting = [start_server(database_url) for _ in orders]
        for server in starting:
            stack.push(server)
        results = await asyncio.gather(*map(write, [s.__enter__() for s in starting], orders))
    assert sum(stored for stored, _ in results) == 5 * 81
    assert [spend for _, spend in results] == [{"red": "200/0 $2"}] * 3


def test_list_prices_are_not_imported_until_a_model_call_starts(tmp_path, prices_file):
    program = f"""
import asyncio, pathlib, sys
from tests.support.ledger import Script, open_ledger, usage

async def main():
    async with open_ledger("sqlite:///{tmp_path}/a.db", pathlib.Path("{prices_file}")) as ledger:
        await ledger.send(Script().start("a", provider="").complete("a", usage(40, 4)))
        print(sorted({{"genai_prices", "alembic", "structlog"}} & sys.modules.keys()))
        await ledger.send(Script("other").start("a"))
        print("genai_prices" in sys.modules)

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["[]", "True"], done.stderr
