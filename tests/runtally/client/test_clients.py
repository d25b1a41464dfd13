import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from executor_service.delivery.ledger import Ledger
from runtally.client import AsyncClient, Client, read_workflow, status_name
from runtally_api.accounting.v1.accounting_pb2 import GetRunUsageRequest
from runtally_api.executor.v1.executor_pb2 import Workspace
from service_kit.errors import FailedPrecondition, InvalidArgument, NotFound, Unavailable
from tests.runtally.cli.test_running import FLAKY
from tests.runtally.cli.test_serving import HELD
from tests.support.cli import TOKEN
from tests.support.waiting import eventually, free_port


@pytest.fixture
def project(cli, monkeypatch):
    cli.workflow("flaky", FLAKY)
    cli.workflow("held", HELD)
    cli.workflow("echo", "nodes: [{id: a, bash: 'echo $ARGUMENTS'}]")
    cli.workflow("gate", "nodes: [{id: a, approval: {message: Go, capture_response: true}}]")
    monkeypatch.chdir(cli.project)
    return cli


@pytest.fixture(params=["embedded", "remote"])
def client(request, project):
    addresses = []
    if request.param == "remote":
        addresses = [server.address for server in reversed(project.serve())]
    with Client(*addresses, token=TOKEN) as opened:
        yield opened


def test_every_method(client, project):
    here = Workspace(directory=str(project.project))
    run = client.start("flaky", "it", workspace=here, labels={"team": "a"}, wait=True)
    assert (status_name(run), dict(run.labels)) == ("failed", {"team": "a"})
    project.write("mended", "")
    assert status_name(client.resume(run.run_id, wait=True)) == "completed"
    assert client.output("last") == "built plan for it"
    assert client.usage("last").usage.cost_usd == "0.00045"
    assert [node.node_id for node in client.get("last").nodes] == ["a", "b"]
    events = [event for update in client.watch("last", after=(2, 0)) for event in update.events]
    assert {event.invocation for event in events} == {2}

    gate = client.wait(client.start("gate").run_id)
    assert status_name(client.decide(gate.run_id, "approve", "fine", wait=True)) == "completed"
    assert client.output(gate.run_id, "a") == "fine"
    held = client.cancel(client.start("held").run_id, wait=True)
    assert client.list(status="cancelled") == [held]
    assert [one.workflow for one in client.list(limit=2)] == ["held", "gate"]

    with pytest.raises(FailedPrecondition):
        client.resume(run.run_id)
    with pytest.raises(NotFound):
        list(client.watch("no-such-run"))
    with pytest.raises(NotFound):
        client.call(lambda inner: inner.accounting.GetRunUsage(GetRunUsageRequest(run_id="x")))
    with pytest.raises(InvalidArgument):
        client.start("echo", max_cost_usd=float("inf"))


def test_threads_share_a_client(client):
    files = read_workflow("echo")
    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(lambda n: client.start(files, str(n), wait=True), range(16)))
    assert [client.output(run.run_id) for run in runs] == [str(n) for n in range(16)]


def test_leaving_an_embedded_client_pauses_its_runs(project):
    with Client() as client:
        run = client.start("held")
        next(client.watch(run.run_id))
    with pytest.raises(FailedPrecondition, match="not open"):
        client.get(run.run_id)
    with Client() as client:
        assert status_name(client.get(run.run_id).run) == "paused"


async def test_a_start_that_loses_its_executor_makes_one_run(project):
    accounting, executor = project.serve("--grace-seconds", 0)
    async with AsyncClient(executor.address, accounting.address, token=TOKEN) as client:
        here = Workspace(directory=str(project.project))
        starting = asyncio.create_task(client.start("held", workspace=here, wait=True))
        await eventually(lambda: client.list(status="running"))
        await asyncio.to_thread(executor.stop)
        project.write("go", "")
        await asyncio.to_thread(executor.start)
        run = await starting
        assert status_name(run) == "completed"
        assert await client.list() == [run]


async def test_an_executor_that_never_answered_is_not_waited_for(project):
    async with AsyncClient(f"127.0.0.1:{free_port()}") as client:
        with pytest.raises(Unavailable, match="cannot reach the executor"):
            await client.start("echo")
        with pytest.raises(Unavailable, match="cannot reach the executor"):
            await client.get("last")


def test_a_wrong_argument_is_named_and_a_client_opens_again(project):
    client = Client()
    with client:
        run = client.start("echo", wait=True)
    with client:
        for named, mistake in {
            "inputs": lambda: client.start("echo", inputs={"n": 1}),
            "message": lambda: client.start("echo", "\ud800"),
            "max_parallel": lambda: client.start("echo", max_parallel=-1),
            "token limit": lambda: client.start("echo", max_tokens=1e6),
            "reload": lambda: client.resume(run.run_id, reload=True),
            "run_id": lambda: client.wait(run),
        }.items():
            with pytest.raises(InvalidArgument, match=named):
                mistake()
        assert [each.run_id for each in client.list()] == [run.run_id]


def test_a_cancel_reads_no_large_output(cli, monkeypatch):
    cli.workflow(
        "w", "nodes: [{id: a, bash: 'seq 100000'}, {id: b, bash: 'false', depends_on: [a]}]"
    )
    reads, read = [], Ledger._output
    monkeypatch.setattr(Ledger, "_output", lambda *given: reads.append(given) or read(*given))
    with Client(home=cli.home) as client:
        run_id = client.start("w", project=cli.project, wait=True).run_id
        client.resume(run_id, wait=True)
        assert len(reads) == 1
        assert status_name(client.cancel(run_id, abandon=True, wait=True)) == "cancelled"
        assert len(reads) == 1
        assert client.output(run_id, "a").split()[-1] == "100000"
