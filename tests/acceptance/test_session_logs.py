"""`runtally import claude|codex` as people use it, also on logs that the real programs wrote."""

import json
import signal
from pathlib import Path

import claude_agent_sdk
import codex_cli_bin
import psutil
import pytest

from service_kit.environment import user_at_host
from tests.support.cli import TOKEN
from tests.support.session_logs import expected, reported, write_corpus
from tests.support.waiting import wait_until

CLAUDE = Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude"


@pytest.fixture
def home(cli):
    home = Path(cli.env["HOME"])
    cli.env |= {"CLAUDE_CONFIG_DIR": str(home / ".claude"), "CODEX_HOME": str(home / ".codex")}
    return home


def prompt(tag, script=""):
    return f"[[model tag={tag} in=1000 out=50 cache_read=200 {script}]]"


def kill_in_its_second_response(process, model_server, log_has_the_first):
    model_server.wait_for("hanging", "kill")
    wait_until(log_has_the_first, what="the log to be written")
    process.kill()


def test_the_logs_of_the_real_claude_code_match_the_bill(cli, home, model_server):
    loop, fork, subagent, killed = (f"{n:08}-0000-4000-8000-{n:012}" for n in range(4))

    def claude(text, *options):
        allowed = ["--model", "claude-sonnet-4-6", "--allowedTools", "Bash,Agent"]
        return cli.spawn("-p", text, *allowed, *options, program=[CLAUDE])

    def two_requests_are_logged():
        logs = home.glob(f".claude/projects/*/{killed}.jsonl")
        return any(log.read_text().count('"type":"api-request"') == 2 for log in logs)

    claude(prompt("loop", "tools=2"), "--session-id", loop).finish()
    cli("import", "claude")
    claude("/compact", "--resume", loop).finish()
    claude(
        prompt("cut", "cut=1"), "--resume", loop, "--fork-session", "--session-id", fork
    ).finish()
    claude(prompt("resume"), "--resume", loop).finish()
    claude(prompt("sub", "subagent=1 sub_tools=1"), "--session-id", subagent).finish()
    assert reported(cli, "claude") == (*model_server.reported(), {fork})

    process = claude(prompt("kill", "tools=2 hang=2"), "--session-id", killed)
    kill_in_its_second_response(process, model_server, two_requests_are_logged)
    # The opening figures of the last response reached the program, and not its log.
    tokens, output = model_server.reported()
    assert reported(cli, "claude") == (tokens - 1200, output - 1, {fork, killed})
    nodes = cli.json("spend", "--by", "node", "--where", f"session={subagent}")["rows"]
    assert len(nodes) == 2


def test_the_logs_of_the_real_codex_match_the_bill(cli, home, model_server):
    def codex(*arguments):
        program = [codex_cli_bin.bundled_codex_path()]
        return cli.spawn("exec", "--json", "--skip-git-repo-check", *arguments, program=program)

    def thread_of(process, status=0):
        return json.loads(process.finish(status).stdout.splitlines()[0])["thread_id"]

    def first_response_is_logged():
        return '"token_count"' in max(home.glob(".codex/sessions/*/*/*/*.jsonl")).read_text()

    loop = thread_of(codex(prompt("loop", "tools=2")))
    cli("import", "codex")
    codex("resume", loop, prompt("resume")).finish()
    codex("fork", loop, prompt("fork")).finish()
    parent = thread_of(codex(prompt("sub", "subagent=1 sub_tools=1")))
    cut = thread_of(codex(prompt("cut", "tools=1 cut=2")))
    process = codex(prompt("kill", "tools=2 hang=2"))
    kill_in_its_second_response(process, model_server, first_response_is_logged)
    killed = thread_of(process, -signal.SIGKILL)

    assert reported(cli, "codex") == (*model_server.reported(), {cut, killed})
    usage = cli.json("show", f"session:{parent}")["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == model_server.reported("sub")


def test_a_newcomer_gets_an_answer_and_a_folder_is_followed_unless_once(cli, home, tmp_path):
    assert "runtally import claude" in cli("spend").stdout
    assert "does not exist" in cli("import", "claude", status=2).stderr
    assert "has no logs" in cli("import", "codex", cli.project, status=2).stderr
    truth = write_corpus(home, 3, seed=41)
    # No SDK can be imported, as without the extras.
    for name in ("claude_agent_sdk", "openai_codex", "anthropic", "openai"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    cli.env["PYTHONPATH"] = str(tmp_path)
    assert "claude-" in cli("import", "claude", "--once").stdout
    assert "gpt-" in cli("import", "codex").stdout
    assert {limit["window_minutes"] for limit in cli.json("spend")["limits"]} == {300, 10080}
    assert "Leave out --since" in cli("spend", "--until", "2020-01").stdout
    assert "--sessions" in cli("runs").stderr
    assert {run["workflow"] for run in cli.json("runs", "--sessions")} == {"claude-code", "codex"}
    assert [row["key"] for row in cli.json("spend", "--by", "user")["rows"]] == [user_at_host()]

    more = write_corpus(home, 3, seed=42)
    assert reported(cli, "claude") == expected(truth, "claude")
    assert reported(cli, "codex")[0] == expected(truth, "codex")[0] + expected(more, "codex")[0]
    assert cli.json("spend", "--db", f"sqlite:///{tmp_path}/other.db")["rows"] == []


def test_machines_add_up_in_a_remote_ledger_although_one_is_killed(cli, home, tmp_path):
    accounting = cli.server("accounting").start()
    cli.env |= {"RUNTALLY_ACCOUNTING": accounting.address, "RUNTALLY_TOKEN": TOKEN}
    ours = expected(write_corpus(home, 70, seed=51, agents=["claude"]), "claude")
    theirs = expected(write_corpus(tmp_path / "other", 3, seed=52), "claude")
    other_machine = {"RUNTALLY_HOME": str(tmp_path / "other" / "state")}

    importing = cli.spawn("import", "claude")
    [reader] = wait_until(psutil.Process(importing.popen.pid).children, what="the reading process")
    importing.kill()
    wait_until(lambda: not reader.is_running() or reader.status() == psutil.STATUS_ZOMBIE)
    both = [
        cli.spawn("import", "claude"),
        cli.spawn("import", "claude", tmp_path / "other", env=other_machine),
    ]
    for process in both:
        process.finish()
    assert reported(cli, "claude") == (
        ours[0] + theirs[0],
        ours[1] + theirs[1],
        ours[2] | theirs[2],
    )
