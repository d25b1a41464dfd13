"""The real server, over HTTP and gRPC."""

import asyncio
import gzip
import json
import resource
import shutil
import ssl
import subprocess
import sys
import zlib
from contextlib import contextmanager

import grpc
import psutil
import pytest
import requests
from google.rpc import status_pb2
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from accounting_service.app import open_accounting_server
from accounting_service.otlp import http
from accounting_service.otlp.limits import MAX_PARTS, MAX_REQUEST_BYTES, MAX_USAGE_RECORDS
from runtally_api.accounting.v1 import accounting_pb2_grpc, spend_pb2
from service_kit.asgi import serve_asgi
from service_kit.callers import Caller
from service_kit.errors import Unavailable
from tests.support.certificates import Authority
from tests.support.cli import RUNTALLY
from tests.support.models import scrubbed_environment
from tests.support.servers import ServerProcess
from tests.support.telemetry import JSON, PROTOBUF, claude_request, encode, generated, logs
from tests.support.waiting import wait_until

SERVICES = {"logs": "logs.v1.Logs", "traces": "trace.v1.Trace", "metrics": "metrics.v1.Metrics"}
MEMORY_ALLOWANCE = 400 * 2**20


class Receiver:
    def __init__(self, server):
        self.server, self.http = server, server.logged("listening")[0]["http"]
        self.session = requests.Session()
        self.session.trust_env = False

    def post(self, signal, body, media_type=PROTOBUF, token="writer", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"Content-Type": media_type, "Authorization": f"Bearer {token}"}
        return self.session.post(f"http://{self.http}/v1/{signal}", body, headers=headers)

    def call(self, signal, body, token="writer", **options):
        """The name of the status."""
        with grpc.insecure_channel(self.server.address) as channel:
            method = f"/opentelemetry.proto.collector.{SERVICES[signal]}Service/Export"
            try:
                channel.unary_unary(method)(body, metadata=bearer(token), **options)
            except grpc.RpcError as error:
                return error.code().name
        return "OK"

    def input_tokens(self, source):
        with grpc.insecure_channel(self.server.address) as channel:
            stub = accounting_pb2_grpc.AccountingServiceStub(channel)
            request = spend_pb2.GetSpendRequest(group_by=["source"])
            rows = stub.GetSpend(request, metadata=bearer("reader")).rows
        return sum(row.usage.input_tokens for row in rows if row.key == source)


def bearer(token):
    return [("authorization", f"Bearer {token}")]


@contextmanager
def serving(folder, *options):
    tokens = folder / "tokens"
    tokens.write_text("writer write\nreader read\n")
    command = [*RUNTALLY, "serve", "accounting", "--listen=127.0.0.1:0", "--otlp-listen=0"]
    command += ["--accepted-tokens-file", tokens, *options]
    # Each thread's own arena would count against a cap on memory, though it is never touched.
    env = scrubbed_environment(folder, "") | {"MALLOC_ARENA_MAX": "1"}
    with ServerProcess(command, env) as server:
        yield Receiver(server)
        assert server.terminate() == 0
        assert '"level": "error"' not in server.log_text()


@pytest.fixture(scope="module")
def receiver(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("otlp")) as running:
        yield running


def test_the_sdks_exporters_work_over_both_transports(receiver):
    headers = dict(bearer("writer"))
    url = f"http://{receiver.http}/v1/traces"
    provider = TracerProvider()
    exporters = [
        over_http.OTLPSpanExporter(url, headers=headers, compression=Compression.Gzip),
        over_grpc.OTLPSpanExporter(
            receiver.server.address,
            insecure=True,
            headers=headers,
            compression=grpc.Compression.Gzip,
        ),
    ]
    usage = {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 5}
    usage |= {"gen_ai.request.model": "gpt-5.5"}
    tracer = provider.get_tracer("shop")
    for number, exporter in enumerate(exporters, 1):
        # The second round goes through both exporters, and must count once.
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        agent = usage | {"gen_ai.operation.name": "invoke_agent"}
        with tracer.start_as_current_span("agent", attributes=agent) as parent:
            tracer.start_span("chat", attributes=usage | {"gen_ai.operation.name": "chat"}).end()
        assert exporter.export([parent]).name == "SUCCESS"
        assert receiver.input_tokens("otlp") == 100 * number
    provider.shutdown()


def test_answers_are_those_of_the_specification(receiver):
    mixed = logs(claude_request(), claude_request("req_00000002", output_tokens=-1))
    as_json, as_protobuf = encode("logs", mixed, JSON), encode("logs", mixed, PROTOBUF)
    for token, status, name in [
        ("x", 401, "UNAUTHENTICATED"),
        ("reader", 403, "PERMISSION_DENIED"),
    ]:
        for signal in SERVICES:
            assert receiver.post(signal, as_protobuf, token=token).status_code == status
            assert receiver.call(signal, as_protobuf, token) == name
    assert receiver.input_tokens("claude-code") == 0

    answer = receiver.post("logs", as_json, f"{JSON}; charset=utf-8")
    assert (answer.status_code, answer.headers["Content-Type"]) == (200, JSON)
    assert answer.json()["partialSuccess"]["rejectedLogRecords"] == "1"
    assert receiver.call("logs", as_protobuf) == "OK"
    assert receiver.input_tokens("claude-code") == 100

    for signal in SERVICES:
        assert receiver.post(signal, b"{}", JSON).json() == {}
        assert receiver.call(signal, b"") == "OK"
    metrics = generated("metrics", "Request")(resource_metrics=[{"scope_metrics": [{}]}])
    answer = receiver.post("metrics", metrics.SerializeToString())
    assert (answer.status_code, answer.content) == (200, b"")

    answer = receiver.post("logs", b"\xff\xff")
    assert (answer.status_code, answer.headers["Content-Type"]) == (400, PROTOBUF)
    assert "ExportLogsServiceRequest" in status_pb2.Status.FromString(answer.content).message
    assert receiver.post("logs", b"{}", "text/plain").status_code == 415
    assert receiver.post("logs", b"", Content_Encoding="br").status_code == 415

    halves = logs(claude_request("req_00000003", prompt="\ud83d", answer="\ude00 \U0001f600"))
    assert receiver.post("logs", encode("logs", halves, JSON), JSON).json() == {}
    assert receiver.input_tokens("claude-code") == 200


async def test_a_sender_is_told_to_try_again_until_its_request_is_committed(tmp_path, monkeypatch):
    async def refuse(*_arguments):
        raise Unavailable("the database is down")

    body = encode("logs", logs(claude_request()), PROTOBUF)
    async with (
        open_accounting_server(f"sqlite:///{tmp_path}/ledger.db", None) as service,
        serve_asgi(service.http_app(lambda _headers, _roles: Caller()), "0") as address,
    ):
        session = requests.Session()
        session.trust_env, session.headers["Content-Type"] = False, PROTOBUF

        async def post():
            answer = await asyncio.to_thread(session.post, f"http://{address}/v1/logs", body)
            return answer.status_code, answer.headers.get("Retry-After")

        with monkeypatch.context() as outage:
            outage.setattr(service.servicer._database, "write", refuse)
            assert await post() == (503, "1")
        monkeypatch.setattr(http, "MAX_HELD_BYTES", len(body) - 1)
        assert await post() == (503, "1")
        # It fits only if the refused requests have given their room back.
        monkeypatch.setattr(http, "MAX_HELD_BYTES", len(body))
        assert await post() == (200, None)


def field(number, content):
    length, size = bytearray(), len(content)
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def gzip_bomb():
    """2 GiB in 2 MB."""
    packer = zlib.compressobj(wbits=31)
    start, part = (packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "ab")
    return start + part * 2048


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_oversized_and_malformed_requests_are_refused_under_a_memory_cap(receiver):
    server = psutil.Process(receiver.server.process.pid)
    cap = server.memory_info().data + MEMORY_ALLOWANCE
    resource.prlimit(server.pid, resource.RLIMIT_DATA, (cap, cap))

    def empty_spans(count):
        return field(1, field(2, b"\x12\x00" * count))

    nested = b""
    for _ in range(200):
        nested = field(5, field(1, nested))
    deep = field(1, field(2, field(2, field(9, field(2, nested)))))
    for body, status, name in [
        (bytes(MAX_REQUEST_BYTES + 1), 413, "RESOURCE_EXHAUSTED"),
        (empty_spans(15_000_000), 413, "RESOURCE_EXHAUSTED"),
        (deep, 400, "INVALID_ARGUMENT"),
        (empty_spans(MAX_PARTS * 2)[:10] + b"\xff" * 3_000_000, 400, "INVALID_ARGUMENT"),
    ]:
        assert receiver.post("traces", body).status_code == status
        assert receiver.call("traces", body) == name
    packed = {"compression": grpc.Compression.Gzip}
    assert receiver.call("traces", bytes(100 * 2**20), **packed) == "RESOURCE_EXHAUSTED"

    responses = logs(*[claude_request()] * (MAX_USAGE_RECORDS + 1))
    for body, status in [
        (b'{"x":' + b"[" * 5_000_000, 400),
        (b'{"x":' * 500_000, 400),
        (b'{"resourceLogs":[' + b"{}," * 10_000_000 + b"{}]}", 413),
        (b'{"resourceLogs":"none"}', 400),
        (b'{"resourceLogs":[{"scopeLogs":[{"scope":{"name":"\xff"}}]}]}', 400),
        (json.dumps(responses).encode(), 413),
        ((b" " * 2**20 for _ in range(40)), 413),
    ]:
        assert receiver.post("logs", body, JSON).status_code == status
    for body, status in [(gzip_bomb(), 413), (b"plain", 400), (gzip.compress(b"x" * 99)[:-9], 400)]:
        assert receiver.post("logs", body, Content_Encoding="gzip").status_code == status
    assert receiver.post("logs", b"").status_code == 200


def test_http_has_the_servers_tls_and_follows_a_new_certificate(tmp_path):
    first, second = Authority(tmp_path / "first"), Authority(tmp_path / "second")
    cert, key = first.issue("server")
    client = tuple(map(str, first.issue("client")))
    options = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", first.cert]
    with serving(tmp_path, *options) as receiver:

        def accepted(authority, identity):
            headers = dict(bearer("writer")) | {"Content-Type": PROTOBUF, "Connection": "close"}
            url = f"https://{receiver.http}/v1/logs"
            try:
                return receiver.session.post(
                    url, headers=headers, verify=str(authority.cert), cert=identity
                ).ok
            except (requests.ConnectionError, ssl.SSLError):
                return False

        assert accepted(first, client)
        assert not accepted(first, None)
        for new, old in zip(second.issue("server"), (cert, key), strict=True):
            shutil.copy(new, old)
        wait_until(lambda: accepted(second, client), what="the new certificate")
        assert not accepted(second, None)
        assert not accepted(second, tuple(map(str, second.issue("stranger"))))


def test_http_off_loopback_needs_tls(cli):
    refused = cli("serve", "accounting", "--listen=0", "--otlp-listen=0.0.0.0:0", status=None)
    assert refused.status != 0
    assert "--allow-plaintext" in refused.stderr


def test_only_those_who_use_the_libraries_import_them():
    script = """
import sys, runtally.cli, runtally.embedded, accounting_service.app
assert not {"opentelemetry", "starlette", "uvicorn"} & set(sys.modules)
import accounting_service.otlp.receiver, service_kit.daemon
assert not {"starlette", "uvicorn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
