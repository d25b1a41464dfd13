import json
import subprocess
import sys

import pytest

from service_kit import logs
from service_kit.environment import hide
from service_kit.errors import InvalidArgument

log = logs.get_logger("tests")


@pytest.fixture(autouse=True)
def _own_configuration(monkeypatch):
    monkeypatch.setattr(logs, "_as_json", False)
    monkeypatch.setattr(logs, "_threshold", logs.LEVELS["warning"])


def test_a_server_logs_one_strict_json_object_a_line(capsys):
    logs.configure_logging(as_json=True, level="info")
    log.info("started", run_id="r1", text="two\nlines", value=float("nan"), counts=[1, 2.5])
    log.debug("too_fine")
    out, err = capsys.readouterr()
    line = json.loads(err, parse_constant=pytest.fail)
    assert line.pop("timestamp").endswith("Z")
    assert (out, line) == (
        "",
        {"event": "started", "level": "info", "logger": "tests", "run_id": "r1"}
        | {"text": "two\nlines", "value": "nan", "counts": [1, 2.5]},
    )


@pytest.mark.parametrize("as_json", [False, True])
def test_secrets_are_hidden_in_fields_and_tracebacks(capsys, as_json):
    logs.configure_logging(as_json=as_json)
    token, password = 'a"secret\\' + "token", "hunter" + "22"
    hide(token)
    try:
        raise OSError(f"cannot reach postgresql://me:{password}@db/name")
    except OSError:
        log.exception("failed", sent={"headers": [token]}, url=f"https://{password}@host/repo.git")
    err = capsys.readouterr().err
    assert "OSError" in err and "host/repo.git" in err
    assert not any(secret in err for secret in (password, "secret\\"))


def test_a_readable_line_holds_no_control_codes(capsys):
    log.warning("usage_rejected", node="a\x1b[2J")
    err = capsys.readouterr().err
    assert "usage_rejected" in err and "\x1b" not in err


def test_a_wrong_level_is_named(monkeypatch):
    monkeypatch.setenv("RUNTALLY_LOG_LEVEL", "loud")
    with pytest.raises(InvalidArgument, match="debug, info, warning, error"):
        logs.configure_logging(as_json=False)


def test_serving_and_quiet_logging_load_nothing_heavy():
    script = """
import sys
from service_kit import channels, crash_points, logs, metrics, migrations, paging, serving
logs.get_logger("tests").info("below_the_level")
metrics.Counter("runtally_things_total", "Things.").inc()
heavy = {"structlog", "rich", "prometheus_client", "alembic", "psycopg", "grpc_health.v1"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
