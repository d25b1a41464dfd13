"""The sandbox, the user's own config and the options, on the real Codex."""

import asyncio
import subprocess
from pathlib import Path

import pytest

from executor_service.graph.outcomes import Completed
from tests.support.calls import directive
from tests.support.waiting import wait_until
from tests.tools.model_server import Handler

GIT = "git -c user.name=Test -c user.email=test@example.com"


@pytest.fixture
def config(scrubbed_env):
    return Path(scrubbed_env["HOME"], ".codex", "config.toml")


def shell(command, directory):
    return subprocess.check_output(command, shell=True, cwd=directory, text=True).strip()


def fetch(model_server):
    return f"python3 -c 'import urllib.request as r; r.urlopen(\"{model_server.url}/bill\")'"


@pytest.mark.parametrize("in_worktree", [False, True])
async def test_it_can_commit(in_worktree, ask, config, workspace):
    shell(f"git init -q && {GIT} commit -q --allow-empty -m first", workspace)
    shell("git worktree add -q ../tree", workspace)
    directory = workspace.parent / "tree" if in_worktree else workspace

    command = f"echo text > file && git add file && {GIT} commit -m second"
    attempt = await ask("codex", directive(tools=1, run=command), directory=directory)

    assert shell("git log -1 --format=%s", directory) == "second", attempt.transcript


@pytest.mark.parametrize("continued", [False, True])
async def test_sandbox_has_artifacts_and_network(continued, ask, config, workspace, model_server):
    artifacts = workspace.parent / "artifacts"
    artifacts.mkdir()
    session_id = (await ask("codex", directive())).session_id if continued else ""
    before = config.read_text()

    command = f"touch ../artifacts/kept ../outside; {fetch(model_server)} && touch online"
    prompt = directive(tools=1, run=command)
    await ask("codex", prompt, writable_directories=(artifacts,), session_id=session_id)

    assert (artifacts / "kept").exists() and (workspace / "online").exists()
    assert not (workspace.parent / "outside").exists()
    assert config.read_text() == before


async def test_commands_have_a_temporary_folder_that_is_removed(ask, workspace):
    await ask("codex", directive(tools=1, run="mktemp > name"))

    made = Path((workspace / "name").read_text().strip())
    assert made.is_absolute() and not made.parent.exists()


async def test_stop_in_a_command_leaves_no_mount_points(ask, workspace):
    artifacts = workspace.parent / "artifacts"
    artifacts.mkdir()
    (workspace / ".agents").mkdir()
    prompt = directive(tools=1, run="touch began; sleep 60")

    began = workspace / "began"
    await ask.stop("codex", prompt, lambda _: began.exists(), writable_directories=(artifacts,))

    assert {path.name for path in workspace.iterdir()} == {".agents", "began"}
    assert not list(artifacts.iterdir())


async def test_calls_that_share_a_folder_leave_each_others_sandbox_alone(ask, workspace, sent):
    shell("git init -q && mkdir part && echo 'Mind the zebra.' > AGENTS.md", workspace)
    part = workspace / "part"

    def start(name, awaited, then=":"):
        command = f"touch {name}; until [ -e {awaited} ]; do sleep 0.02; done; {then}"
        return asyncio.create_task(ask("codex", directive(tools=1, run=command), directory=part))

    first = start("first", "second")
    await asyncio.to_thread(wait_until, (part / "first").exists)
    second = start("second", "alone", "mkdir -p .codex/planted || touch refused")
    await first
    (part / "alone").touch()
    await second

    assert {path.name for path in part.iterdir()} == {"first", "second", "alone", "refused"}
    assert ["Mind the zebra." in str(body) for body in sent] == [True] * 4


async def test_users_own_project_markers_win(ask, config, workspace, sent):
    shell("git init -q && mkdir part && echo 'Mind the zebra.' > AGENTS.md", workspace)
    config.write_text(f"project_root_markers = []\n{config.read_text()}")

    await ask("codex", directive(), directory=workspace / "part")

    assert ["Mind the zebra." in str(body) for body in sent] == [False]


async def test_users_own_sandbox_mode_and_model_win(ask, config, workspace):
    config.write_text(f'sandbox_mode = "read-only"\nmodel = "gpt-5.4"\n{config.read_text()}')

    attempt = await ask("codex", directive(tools=1, run="touch made"), model="")

    assert not (workspace / "made").exists()
    assert {usage.model for usage in attempt.responses.values()} == {"gpt-5.4"}


async def test_users_own_network_setting_wins(ask, config, workspace, model_server):
    config.write_text(config.read_text() + "[sandbox_workspace_write]\nnetwork_access = false\n")

    await ask("codex", directive(tools=1, run=f"{fetch(model_server)} || touch offline"))

    assert (workspace / "offline").exists()


async def test_key_from_the_environment_is_used_and_not_saved(ask, config, sent):
    config.write_text(config.read_text().replace('model_provider = "standin"', ""))

    attempt = await ask("codex", directive(), env={"OPENAI_API_KEY": "dummy-key"})

    assert isinstance(attempt.outcome, Completed), attempt.outcome
    assert attempt.tokens == (100, 20)
    assert sent[0]["headers"]["authorization"] == "Bearer dummy-key"
    assert not config.with_name("auth.json").exists()


async def test_broken_config_is_named(ask, config):
    config.write_text("model = [")

    attempt = await ask("codex", directive())

    assert "config.toml" in attempt.outcome.error and not attempt.sent


async def test_mcp_server(ask, oracle, first_calls):
    first_calls("tell", {}, namespace="mcp__oracle")

    attempt = await ask("codex", directive(), mcp=oracle, env={"SECRET_WORD": "swordfish"})

    assert "swordfish" in attempt.transcript


async def test_web_search_mode(ask, sent):
    await ask("codex", directive())
    await ask("codex", directive(), web_search_mode="live")

    searches = [any(tool["type"] == "web_search" for tool in body["tools"]) for body in sent]
    assert searches == [False, True]


async def test_subagent_left_running_is_ended_and_makes_a_lower_bound(ask):
    attempt = await ask("codex", directive(subagent=2, sub_hang=1), model="")

    assert isinstance(attempt.outcome, Completed)
    assert attempt.tokens == (200, 40) and not attempt.exact


@pytest.mark.parametrize(
    ("setting", "model"),
    [("fast", ""), ("flex", "gpt-5.5"), ("fast", "gpt-4.1"), ("", "gpt-6-sol")],
)
async def test_each_response_has_the_service_tier_that_was_sent(setting, model, ask, config, sent):
    if setting:
        config.write_text(f'service_tier = "{setting}"\n{config.read_text()}')

    attempt = await ask("codex", directive(subagent=1), model=model)

    tiers = [usage.service_tier for usage in attempt.responses.values()]
    assert tiers == [body.get("service_tier", "") for body in sent]


async def test_session_goes_on_with_only_the_shared_home(ask, config, tmp_path, sent):
    """As on another pod of the shipped deployment, whose databases are its own."""
    home = tmp_path / "volume" / "codex"
    pod = {"CODEX_HOME": str(home), "CODEX_SQLITE_HOME": str(tmp_path / "first")}
    keyless = await ask("codex", directive(), env=pod | {"OPENAI_API_KEY": ""})
    assert "has no login" in keyless.outcome.error
    (home / "config.toml").write_text(config.read_text())
    first = await ask("codex", directive(say="remember me"), env=pod)

    pod["CODEX_SQLITE_HOME"] = str(tmp_path / "second")
    await ask("codex", directive(), env=pod, session_id=first.session_id, fork_session=True)

    assert "remember me" in str(sent[-1]) and not list(home.glob("*.sqlite"))


@pytest.mark.parametrize(
    ("policy", "own"),
    [("", ""), ("", "info"), ('exclude = ["SECRET"]', ""), ('filters = {SECRET = "exclude"}', "")],
)
async def test_commands_do_not_get_our_log_setting(policy, own, ask, config):
    config.write_text(f"{config.read_text()}\n[shell_environment_policy]\n{policy}\n")
    prompt = directive(tools=1, run="echo ${RUST_LOG-unset},${SECRET-unset}.")

    env = {"SECRET": "x"} | ({"RUST_LOG": own} if own else {})
    attempt = await ask("codex", prompt, env=env)

    assert f"{own or 'unset'},{'unset' if policy else 'x'}." in attempt.transcript


async def test_a_silent_retry_of_an_unanswered_request_is_a_lower_bound(
    ask, config, model_server, monkeypatch
):
    retrying = 'wire_api = "responses"\nrequest_max_retries = 4'  # As the built-in providers do.
    config.write_text(config.read_text().replace('wire_api = "responses"', retrying))
    deliver = Handler.deliver

    def drop_the_first(handler, *response):
        handler.close_connection = len(model_server.requests()) == 1
        return None if handler.close_connection else deliver(handler, *response)

    monkeypatch.setattr(Handler, "deliver", drop_the_first)
    attempt = await ask("codex", directive())

    assert (attempt.outcome.output, len(model_server.requests()), attempt.exact) == ("ok", 2, False)
