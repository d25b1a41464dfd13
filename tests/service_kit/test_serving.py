import asyncio
from contextlib import AsyncExitStack

import grpc
import pytest
from grpc_status import rpc_status

from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from service_kit import errors
from service_kit.callers import Grant
from service_kit.channels import open_aio_channel, open_channel, rpc_errors
from service_kit.health import Readiness
from service_kit.serving import serve
from service_kit.tokens import Guard
from tests.support.echo import DESCRIPTOR, Echo
from tests.support.waiting import eventually, free_port

TOKEN = "a-test-token"
GUARD = Guard(lambda: {TOKEN: Grant()})


@pytest.fixture
def echo():
    return Echo()


@pytest.fixture
async def address(echo):
    readiness = Readiness()
    readiness.started([echo.service()])
    async with serve([echo.service()], "0", guard=GUARD, readiness=readiness) as address:
        yield address


@pytest.fixture
async def channel(address):
    async with open_aio_channel(address, token=TOKEN) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return AccountingServiceStub(channel)


def ask(stub, run_id="", **options):
    return stub.GetRunUsage(pb.GetRunUsageRequest(run_id=run_id), **options)


async def test_a_unix_socket_needs_no_token_and_ignores_proxies(echo, tmp_path, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.chdir(tmp_path)
    async with serve([echo.service()], "unix:s") as address, open_aio_channel(address) as channel:
        await ask(AccountingServiceStub(channel))
    assert echo.calls == 1


async def test_a_sync_channel_sends_the_token_and_ignores_proxies(echo, address, monkeypatch):
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("RUNTALLY_TOKEN", TOKEN)
    with open_channel(address) as channel:
        method = AccountingServiceStub(channel).GetRunUsage
        await asyncio.to_thread(method, pb.GetRunUsageRequest())
        await asyncio.to_thread(method.future(pb.GetRunUsageRequest()).result)
    assert echo.calls == 2


async def test_a_port_alone_binds_loopback(address):
    assert address.startswith("127.0.0.1:")


async def test_tcp_is_never_served_without_a_guard(echo):
    with pytest.raises(ValueError, match="guard"):
        await serve([echo.service()], "0").__aenter__()


async def test_a_second_server_cannot_share_the_port(echo, address):
    with pytest.raises(errors.FailedPrecondition, match="in use"):
        await serve([echo.service()], address, guard=GUARD).__aenter__()


@pytest.mark.parametrize("kind", errors.RuntallyError.__subclasses__())
async def test_an_error_arrives_as_itself(stub, kind):
    with pytest.raises(kind, match=r"^no run café$"), rpc_errors():
        await ask(stub, f"{kind.__name__}:no run café")


async def test_a_status_has_details(stub):
    with pytest.raises(grpc.RpcError) as caught:
        await ask(stub, "NotFound:gone")
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    (detail,) = rpc_status.from_call(caught.value).details
    assert b"NOT_FOUND" in detail.value and detail.TypeName() == "google.rpc.ErrorInfo"


@pytest.mark.parametrize("letter", "aé")
async def test_a_long_message_keeps_its_status_with_a_stock_client(address, letter):
    async with grpc.aio.insecure_channel(address) as channel:
        for _ in range(50):  # past its soft limit, a client drops headers at random
            with pytest.raises(errors.NotFound, match="cut short"), rpc_errors():
                await ask(
                    AccountingServiceStub(channel),
                    "NotFound:" + letter * 100_000,
                    metadata=[("authorization", f"Bearer {TOKEN}")],
                )


async def test_an_unexpected_error_is_logged_and_not_shown(stub, capfd):
    with pytest.raises(grpc.RpcError) as caught:
        await ask(stub, "bug:inner detail")
    assert caught.value.code() == grpc.StatusCode.INTERNAL
    assert "inner detail" not in caught.value.details()
    assert "KeyError: 'inner detail'" in capfd.readouterr().err


async def test_a_malformed_request_is_an_invalid_argument(channel):
    with pytest.raises(errors.InvalidArgument, match="GetRunUsageRequest"), rpc_errors():
        await channel.unary_unary(f"/{DESCRIPTOR.full_name}/GetRunUsage")(b"\xff\xff")


async def test_a_method_whose_work_is_cancelled_still_answers(stub):
    with pytest.raises(errors.Unavailable, match="interrupted"), rpc_errors():
        await ask(stub, "interrupted:", timeout=60)


async def test_a_deadline_is_honoured(stub):
    with pytest.raises(errors.DeadlineExceeded), rpc_errors():
        await ask(stub, "sleep:100", timeout=0.05)


async def test_streams_go_both_ways(stub):
    call = stub.RecordEvents()
    for _ in range(3):
        await call.write(pb.RecordEventsRequest())
        assert await call.read() == pb.RecordEventsResponse()
    await call.done_writing()
    assert await call.code() == grpc.StatusCode.OK


async def test_a_stream_can_fail_part_way(stub):
    received = []
    with pytest.raises(errors.NotFound, match="r1"), rpc_errors():
        async for response in stub.ReadOutput(pb.ReadOutputRequest(run_id="r1")):
            received.append(response)
    assert len(received) == 1


async def test_a_caller_that_leaves_ends_its_stream_quietly(echo, stub, capfd, caplog):
    for _ in range(20):
        call = stub.ReadOutput(pb.ReadOutputRequest())
        await call.read()
        call.cancel()
    await eventually(lambda: echo.open_streams == 0)
    assert (capfd.readouterr().err, caplog.text) == ("", "")


async def test_no_call_outlives_its_server(echo):
    address = f"127.0.0.1:{free_port()}"
    async with open_aio_channel(address, token=TOKEN) as channel:
        async with serve([echo.service()], address, guard=GUARD):
            stub = AccountingServiceStub(channel)
            calls = [stub.RecordEvents() for _ in range(20)]
            await eventually(lambda: echo.open_streams == len(calls))
        assert echo.open_streams == 0


async def test_calls_spread_over_replicas_and_outlive_one():
    first, second = Echo(), Echo()
    async with AsyncExitStack() as doomed, serve([second.service()], "0", guard=GUARD) as two:
        one = await doomed.enter_async_context(serve([first.service()], "0", guard=GUARD))
        both = f"{one}, {two.replace('127.0.0.1', 'localhost')}"
        async with open_aio_channel(both, token=TOKEN) as channel:
            stub = AccountingServiceStub(channel)

            async def both_called():
                await ask(stub)
                return first.calls and second.calls

            await eventually(both_called)
            await doomed.aclose()
            before = second.calls
            for _ in range(4):
                await ask(stub, wait_for_ready=True)
            assert second.calls == before + 4


async def test_a_channel_finds_a_server_that_starts_later(echo):
    address = f"127.0.0.1:{free_port()}"
    async with open_aio_channel(address, token=TOKEN) as channel:
        stub = AccountingServiceStub(channel)
        with pytest.raises(errors.Unavailable, match=address), rpc_errors():
            await ask(stub)
        async with serve([echo.service()], address, guard=GUARD):
            await ask(stub, wait_for_ready=True)
    assert echo.calls == 1


async def test_an_old_connection_loses_its_streams_but_not_a_call_that_waits(echo):
    async with (
        serve([echo.service()], "0", guard=GUARD, connection_age_seconds=0.5) as address,
        open_aio_channel(address, token=TOKEN) as channel,
    ):
        stub = AccountingServiceStub(channel)
        waiting = stub.GetRunUsage(pb.GetRunUsageRequest(run_id="sleep:2"))
        unread = stub.ReadOutput(pb.ReadOutputRequest())
        await unread.read()
        with pytest.raises(errors.Unavailable, match="its age"), rpc_errors():
            await stub.RecordEvents().read()
        await eventually(lambda: echo.open_streams == 0)
        await waiting
        with pytest.raises(errors.Unavailable, match="its age"), rpc_errors():
            while await unread.read() is not grpc.aio.EOF:
                pass
        await ask(stub, wait_for_ready=True)


async def test_reflection_and_health_are_open_and_truthful(echo, address, grpcurl):
    listed = await asyncio.to_thread(grpcurl, "-plaintext", address, "list")
    assert DESCRIPTOR.full_name in listed.stdout
    check = (grpcurl.call, address, "grpc.health.v1.Health/Check", {})
    assert await asyncio.to_thread(*check) == [{"status": "SERVING"}]
    echo.problem = "the database is down"
    assert await asyncio.to_thread(*check) == [{"status": "NOT_SERVING"}]


async def test_describe_shows_the_contracts_comments(address, grpcurl):
    for symbol in (DESCRIPTOR.full_name, pb.GetRunUsageResponse.DESCRIPTOR.full_name):
        described = await asyncio.to_thread(grpcurl, "-plaintext", address, "describe", symbol)
        assert "  // " in described.stdout, described.stderr
