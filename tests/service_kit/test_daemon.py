import json
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from service_kit import errors
from service_kit.channels import open_channel, rpc_errors
from service_kit.daemon import ServerOptions, _access, _run
from service_kit.home import home_dir
from tests.support.certificates import Authority
from tests.support.programs import require_program
from tests.support.servers import ServerProcess

ROOT = Path(__file__).parents[2]


@pytest.fixture
def start(tmp_path):
    def start(env=(), **options):
        options = json.dumps({"listen": "0", "status_listen": "0", **options}, default=str)
        command = [sys.executable, "-m", "tests.support.echo", options]
        env = {"PYTHONPATH": str(ROOT), "RUNTALLY_HOME": str(home_dir()), **dict(env)}
        return stack.enter_context(ServerProcess(command, env, cwd=tmp_path))

    with ExitStack() as stack:
        yield start


def ask(server, run_id="", token="", timeout=60):
    with open_channel(server.address, token=token) as channel, rpc_errors():
        request = pb.GetRunUsageRequest(run_id=run_id)
        AccountingServiceStub(channel).GetRunUsage(request, timeout=timeout)


def outcome(server, **options):
    try:
        ask(server, **options)
    except errors.RuntallyError as error:
        return error.status
    return "OK"


def test_without_a_token_it_makes_a_private_one_that_a_local_client_finds(start):
    server = start()
    token_file = home_dir() / "token"
    assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
    assert outcome(server) == "OK"
    assert outcome(server, token="another-token") == "UNAUTHENTICATED"
    assert token_file.read_text().strip() not in server.log_text()


def test_a_given_token_reaches_no_child_and_no_log(start):
    secrets = {"RUNTALLY_TOKEN": "given-token", "RUNTALLY_DB": "postgresql://me:hunter22@db/name"}
    server = start(secrets)
    with pytest.raises(errors.NotFound) as caught:
        ask(server, "environment", token="given-token")
    assert "RUNTALLY_HOME" in str(caught.value)
    assert not any(name in str(caught.value) for name in [*secrets, "GRPC_"])
    assert outcome(server, run_id=f"bug:{secrets}", token="given-token") == "INTERNAL"
    assert "KeyError" in server.wait_for("rpc_failed")["exception"]
    assert not any(secret in server.log_text() for secret in ("given-token", "hunter22"))
    assert not home_dir().exists()


def test_tokens_rotate_without_a_restart(start, tmp_path, wait_until):
    accepted = tmp_path / "accepted"
    accepted.write_text("first-token read\n")
    server = start(accepted_tokens_file=accepted)
    assert outcome(server, token="first-token") == "OK"
    accepted.write_text("second-token no-such-role\n")
    wait_until(lambda: outcome(server, token="first-token") and server.logged("reload_failed"))
    assert outcome(server, token="first-token") == "OK"
    accepted.write_text("second-token read\n")
    wait_until(lambda: outcome(server, token="second-token") == "OK")
    assert outcome(server, token="first-token") == "UNAUTHENTICATED"
    accepted.write_text("")
    wait_until(lambda: outcome(server, token="second-token") == "UNAUTHENTICATED")


@pytest.mark.parametrize("listen", ["0.0.0.0:50051", "[::]:50051", "executor.example:50051"])
def test_plaintext_off_loopback_needs_a_flag(listen, monkeypatch):
    assert not ServerOptions(listen).allow_plaintext
    with pytest.raises(errors.InvalidArgument, match="--allow-plaintext"):
        _access(listen)
    monkeypatch.setenv("RUNTALLY_ALLOW_PLAINTEXT", "1")
    guard, credentials = _access(listen)
    assert guard and not credentials


def test_a_client_speaks_tls_to_what_it_does_not_know_as_loopback(start, monkeypatch):
    server = start({"RUNTALLY_TOKEN": "given-token"})
    monkeypatch.setattr("service_kit.addresses.TcpAddress.is_loopback", False)
    assert outcome(server, token="given-token") == "UNAVAILABLE"
    monkeypatch.setenv("RUNTALLY_ALLOW_PLAINTEXT", "1")
    assert outcome(server, token="given-token") == "OK"


def test_tls_certificates_rotate_without_a_restart(start, tmp_path, monkeypatch, wait_until):
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    cert, key = old.issue("server")
    server = start(tls_cert=cert, tls_key=key)
    assert outcome(server) == "UNAVAILABLE"
    monkeypatch.setenv("RUNTALLY_TLS_CA", str(old.cert))
    assert outcome(server) == "OK"
    monkeypatch.setenv("RUNTALLY_TLS_CA", str(new.cert))
    assert outcome(server) == "UNAVAILABLE"
    new_cert, new_key = new.issue("server")
    new_cert.replace(cert)
    monkeypatch.setenv("RUNTALLY_TLS_CA", str(old.cert))
    wait_until(lambda: outcome(server) and server.logged("reload_failed"))
    assert outcome(server) == "OK"
    new_key.replace(key)
    monkeypatch.setenv("RUNTALLY_TLS_CA", str(new.cert))
    wait_until(lambda: outcome(server) == "OK")


def test_a_certificate_must_have_the_servers_name(start, tmp_path, monkeypatch):
    authority = Authority(tmp_path / "ca")
    cert, key = authority.issue("server", "DNS:accounting.example")
    server = start(tls_cert=cert, tls_key=key)
    monkeypatch.setenv("RUNTALLY_TLS_CA", str(authority.cert))
    assert outcome(server) == "UNAVAILABLE"
    monkeypatch.setenv("RUNTALLY_TLS_SERVER_NAME", "accounting.example")
    assert outcome(server) == "OK"


def test_mutual_tls_needs_a_trusted_certificate_and_still_a_token(start, tmp_path, monkeypatch):
    ours, theirs = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs")
    cert, key = ours.issue("server")
    server = start(tls_cert=cert, tls_key=key, tls_client_ca=ours.cert)
    monkeypatch.setenv("RUNTALLY_TLS_CA", str(ours.cert))
    assert outcome(server) == "UNAVAILABLE"
    for authority, expected in ((theirs, "UNAVAILABLE"), (ours, "OK")):
        cert, key = authority.issue("client")
        monkeypatch.setenv("RUNTALLY_TLS_CERT", str(cert))
        monkeypatch.setenv("RUNTALLY_TLS_KEY", str(key))
        assert outcome(server) == expected
    assert outcome(server, token="another-token") == "UNAUTHENTICATED"
    assert server.get("/readyz")[0] == 200


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"CERT": "server.crt"}, "together"),
        ({"CLIENT_CA": "authority.crt"}, "needs --tls-cert"),
        ({"CERT": "server.crt", "KEY": "absent.key"}, "cannot read"),
        ({"CERT": "server.crt", "KEY": "authority.key"}, "its unencrypted key"),
        ({"CERT": "server.crt", "KEY": "server.key", "CLIENT_CA": "server.key"}, "no PEM cert"),
    ],
)
def test_wrong_tls_files_are_named(files, message, tmp_path, monkeypatch):
    Authority(tmp_path / "ca").issue("server")
    for part, name in files.items():
        monkeypatch.setenv(f"RUNTALLY_TLS_{part}", str(tmp_path / "ca" / name))
    with pytest.raises(errors.InvalidArgument, match=message):
        _access("0")


@pytest.mark.parametrize("option", ["listen", "status_listen"])
async def test_a_port_in_use_is_refused_before_the_service_opens(start, option):
    options = ServerOptions(**{"listen": "0", option: start().address})
    with pytest.raises(errors.FailedPrecondition, match="already in use"):
        await _run(options, lambda: pytest.fail("it opened"))


def test_a_unix_socket_is_its_owners_alone(start, tmp_path):
    start(listen="unix:socket")
    assert stat.S_IMODE((tmp_path / "socket").stat().st_mode) == 0o600


def test_on_sigterm_it_is_not_ready_but_serves_until_drained(start, tmp_path):
    server = start(grace_seconds=90)
    assert server.get("/readyz")[0] == 200
    server.process.terminate()
    assert server.wait_for("draining")["grace_seconds"] == 90
    assert (server.get("/readyz")[0], server.get("/livez")[0], outcome(server)) == (503, 200, "OK")
    with open_channel(server.address) as channel:
        open_stream = AccountingServiceStub(channel).ReadOutput(pb.ReadOutputRequest())
        next(open_stream)
        (tmp_path / "drained").touch()
        assert server.process.wait(60) == 0
    levels = {json.loads(line)["level"] for line in server.log_text().splitlines()}
    assert levels == {"info"}


def test_a_second_signal_ends_it_at_once(start):
    server = start(grace_seconds=90)
    server.process.send_signal(signal.SIGINT)
    server.wait_for("draining")
    assert server.terminate() == -signal.SIGTERM


def test_a_lost_dependency_fails_readiness_and_not_liveness(start):
    server = start()
    ask(server, "fall_ill:the database is down")
    assert (server.get("/readyz")[0], server.get("/livez")[0]) == (503, 200)
    assert server.wait_for("readiness_changed")["reason"] == "the database is down"


def test_a_stuck_event_loop_fails_liveness(start, tmp_path, wait_until):
    server = start()
    with open_channel(server.address) as channel:
        request = pb.GetRunUsageRequest(run_id="block:unblocked")
        blocking = AccountingServiceStub(channel).GetRunUsage.future(request)
        wait_until(lambda: server.get("/livez")[0] == 503)
        (tmp_path / "unblocked").touch()
        blocking.result()
    assert server.get("/livez")[0] == 200


def test_metrics_count_and_time_rpcs(start):
    server = start()
    for options in ({}, {"run_id": "NotFound:"}, {"token": "another-token"}):
        outcome(server, **options)
    _, scrape = server.get("/metrics")
    for status in ("OK", "NOT_FOUND", "UNAUTHENTICATED"):
        assert f'runtally_rpcs_total{{method="GetRunUsage",status="{status}"}} 1.0' in scrape
    assert 'runtally_rpc_seconds_count{method="GetRunUsage"} 2.0' in scrape
    command = [require_program("promtool"), "check", "metrics"]
    subprocess.run(command, input=scrape, text=True, check=True)
