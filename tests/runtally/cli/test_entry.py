"""Every mistake gets a message and an exit status. The `cli` fixture refuses any traceback."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from runtally.cli.entry import runtally
from runtally.cli.output import emit_json
from runtally.cli.registry import SECTIONS
from tests.support.cli import RUNTALLY
from tests.support.waiting import free_port

COMMANDS = [name for commands in SECTIONS.values() for name, _, _ in commands]


@pytest.fixture(autouse=True)
def _workflow(cli):
    cli.workflow("w", "nodes: [{id: a, bash: 'seq 100000'}]")


def test_every_command_loads_and_explains_itself():
    for name in COMMANDS:
        _, command, _ = runtally.resolve_command(click.Context(runtally), [name])
        assert command.help, name
        assert "Usage:" in command.get_help(click.Context(command, info_name=name))


def test_the_manual_names_every_command():
    manual = (Path(__file__).parents[3] / "docs" / "cli.md").read_text()
    assert [name for name in COMMANDS if not re.search(rf"`{name}[ `]", manual)] == []


def test_help_needs_neither_grpc_nor_a_database(cli):
    done = cli.spawn("--help", program=[sys.executable, "-X", "importtime", "-m", "runtally"])
    done = done.finish()
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    imported = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not {"grpc", "sqlalchemy", "asyncio", "google.protobuf"} & imported


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("rnu w", "run"),
        ("run", "WORKFLOW"),
        ("run missing", "missing"),
        ("run missing.yaml", "missing.yaml"),
        ("run w --frobnicate", "--frobnicate"),
        ("run w --input novalue", "KEY=VALUE"),
        ("run w --label a=1 --label a=2", "twice"),
        ("run w --max-cost NaN", "dollars"),
        ("run w --max-cost 1,50", "dollars"),
        ("run w --max-cost -1", "dollars"),
        ("run w --max-cost 1e999999999 --dry-run", "dollars"),
        ("run w --max-tokens 99999999999999999999", "token limit"),
        ("run w --max-parallel 0", "--max-parallel"),
        ("run w --provider gemini", "gemini"),
        ("run w --directory nowhere", "nowhere"),
        ("run w --directory . --git-url .", "not both"),
        ("run w --detach --no-wait", "--no-wait"),
        ("run w --detach --directory nowhere", "nowhere"),
        ("resume", "--due"),
        ("resume --due --fresh", "give RUN"),
        ("run w --db nonsense", "URL"),
        ("run w caf\udce9", "UTF-8"),
        ("show last", "last"),
        ("runs --limit 99999999999999", "--limit"),
        ("prune --older-than nan", "--older-than"),
    ],
)
def test_a_mistake_is_named_and_json_stays_one_value(cli, arguments, named):
    done = cli(*arguments.split(), "--json", status=2)
    assert named in done.json["error"]
    assert named in done.stderr


def test_a_home_that_cannot_be_written_is_named(cli):
    home = cli.write("a file", "") / "home"
    assert str(home) in cli("run", "w", env={"RUNTALLY_HOME": str(home)}, status=2).stderr


def test_a_server_that_is_not_there_is_named(cli):
    address = f"127.0.0.1:{free_port()}"
    cli.env["RUNTALLY_EXECUTOR"] = address
    assert "RUNTALLY_ACCOUNTING" in cli("run", "w", status=2).stderr
    cli.env["RUNTALLY_ACCOUNTING"] = address
    for command in (["run", "w"], ["runs"]):
        said = cli(*command, status=1).stderr
        assert said.count(f"cannot reach the executor service at {address}") == 1


def test_a_closed_pipe_ends_the_command_quietly_and_spares_the_run(cli):
    reading, writing = os.pipe()
    os.close(reading)
    options = {"cwd": cli.project, "env": cli.env, "stdout": writing}
    done = subprocess.run([*RUNTALLY, "run", "w"], stderr=writing, **options)
    assert done.returncode == 141
    done = subprocess.run([*RUNTALLY, "output", "last"], stderr=subprocess.PIPE, **options)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
    assert cli.json("show", "last")["status"] == "completed"


@pytest.mark.parametrize("command", ["diff last", "artifacts last made"])
def test_bytes_that_cannot_be_delivered_end_the_command_as_text_does(cli, command):
    cli.workflow("makes", "nodes: [{id: a, bash: 'seq 100000 | tee made > $ARTIFACTS_DIR/made'}]")
    cli.make_repository()
    cli("run", "makes")
    for ending, status in (("| true", 141), ("> /dev/full", 1)):
        cli.spawn("-o", "pipefail", "-c", f"runtally {command} {ending}", program=["bash"]).finish(
            status
        )


@pytest.mark.parametrize(
    "value", [{}, [], "é", {"a": {"b": {"c": 1}, "d": []}, '"': [1, {"e": None}]}]
)
def test_json_in_parts_is_the_same_json(capsys, value):
    emit_json(value)
    assert capsys.readouterr().out == f"{json.dumps(value)}\n"


def test_a_terminal_that_knows_only_ascii_gets_its_output(cli):
    cli.workflow("accents", "nodes: [{id: a, bash: 'echo café'}]")
    cli("run", "accents")
    assert "caf" in cli("show", "last", env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize(
    ("redirection", "status"), [(">&- 2>&- <&-", 0), ("2> /dev/full", 0), ("> /dev/full", 1)]
)
def test_a_run_completes_whatever_became_of_its_streams(cli, redirection, status):
    cli.spawn("-c", f"runtally run w --json {redirection}", program=["bash"]).finish(status)
    assert cli.json("show", "last")["status"] == "completed"


def test_a_folder_whose_name_is_not_utf8_is_named(cli):
    folder = cli.write("caf\udce9/file", "").parent
    assert "UTF-8" in cli("run", "w", cwd=folder, status=2).stderr


@pytest.mark.parametrize("module", ["click", "grpc", "sqlalchemy"])
def test_ctrl_c_during_start_up_is_quiet(cli, module):
    program = f"""
import sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        raise KeyboardInterrupt
sys.addaudithook(interrupt)
from runtally.cli import main
main()
"""
    done = cli.spawn("run", "w", program=[sys.executable, "-c", program]).finish(130)
    assert done.stderr.strip() == ""


def test_a_bad_variable_is_named_and_not_only_its_option(cli):
    done = cli("serve", "accounting", env={"RUNTALLY_GRACE_SECONDS": "soon"}, status=2)
    assert "RUNTALLY_GRACE_SECONDS" in done.stderr
