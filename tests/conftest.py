"""Fixtures that every part's tests share."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from runtally import garbage
from service_kit import environment
from service_kit.grpc_setup import use_grpc_settings
from tests.support import waiting
from tests.support.cli import Cli
from tests.support.forks import ForkServer
from tests.support.models import ModelServer, scrubbed_environment
from tests.support.postgres import Postgres, find_postgres
from tests.support.programs import Grpcurl

TOOLS = Path(__file__).parent.parent / ".tools" / "bin"
os.environ["PATH"] += f"{os.pathsep}{TOOLS}"
IN_CI = bool(os.environ.get("CI"))

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))


def _fail_skip_in_ci(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"nothing is skipped in CI: {report.longrepr[2]}"
    return report


def pytest_configure(config):
    config.addinivalue_line("markers", "installed_command: `cli` starts programs, not forks")


def pytest_sessionstart():
    use_grpc_settings()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting tests imports half a million objects, which would be looked at over and over."""
    garbage.pause_collecting()
    try:
        return (yield)
    finally:
        garbage.collect_new_objects_only()


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch, tmp_path_factory):
    """Keep the developer's own runtally settings and state out of every test."""
    for name in [name for name in os.environ if name.startswith("RUNTALLY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RUNTALLY_HOME", str(tmp_path_factory.mktemp("state") / "runtally"))
    monkeypatch.setattr(environment, "_taken", {})
    monkeypatch.setattr(environment, "_secrets", frozenset())


@pytest.fixture(scope="session")
def postgres():
    """The server that this test process shares. A test that stops one starts its own."""
    if not find_postgres():
        pytest.skip("PostgreSQL is not installed, so only SQLite is tested")
    with Postgres(durable=False) as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'test.db'}"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def model_server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def scrubbed_env(model_server, tmp_path_factory):
    """The whole environment for a child process, as a dict."""
    return scrubbed_environment(tmp_path_factory.mktemp("env"), model_server.url)


@pytest.fixture
def scrubbed_process(scrubbed_env, monkeypatch):
    """Make `scrubbed_env` this process's environment, since the agent SDKs pass all of it on."""
    for name in set(os.environ) - {
        "PYTEST_CURRENT_TEST",
        "GRPC_ENABLE_FORK_SUPPORT",
        "GRPC_VERBOSITY",
    }:
        monkeypatch.delenv(name)
    for name, value in scrubbed_env.items():
        monkeypatch.setenv(name, value)
    return scrubbed_env


@pytest.fixture
def grpcurl():
    return Grpcurl()


@pytest.fixture
def wait_until():
    return waiting.wait_until


@pytest.fixture(scope="session")
def forks():
    with ForkServer() as server:
        yield server


@pytest.fixture
def cli(scrubbed_env, tmp_path, request):
    """The real command line, in a scratch project."""
    installed = request.node.get_closest_marker("installed_command")
    forks = None if installed else request.getfixturevalue("forks")
    with Cli(tmp_path, scrubbed_env, forks) as command_line:
        yield command_line
