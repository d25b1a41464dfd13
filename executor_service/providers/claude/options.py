"""A request as the way to start Claude Code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from executor_service.providers.programs import program_environment
from executor_service.providers.registry import get_provider
from executor_service.providers.request import (
    CLAUDE_EFFORTS,
    DEFAULT_THINKING_BUDGET_TOKENS,
    AgentOptions,
    Hook,
    Json,
    Request,
)
from executor_service.providers.stored_sessions import CLAUDE_ENTRYPOINT
from service_kit.home import private_dir

DEBUG_LOG = "debug.log"

# Allowed without asking. Anything else that needs a permission is denied, as nobody can be asked.
_CODING_TOOLS = (
    "Agent",
    "Bash",
    "Edit",
    "Glob",
    "Grep",
    "Monitor",
    "NotebookEdit",
    "Read",
    "Skill",
    "WebFetch",
    "WebSearch",
    "Write",
)
# These wait for a person, outlive the call, or leave the run's workspace.
_ATTENDED_TOOLS = (
    "AskUserQuestion",
    "CronCreate",
    "EnterPlanMode",
    "EnterWorktree",
    "ScheduleWakeup",
)
# By default Claude Code runs unsandboxed when the sandbox cannot start or the model asks to.
_BINDING_SANDBOX = {"failIfUnavailable": True, "allowUnsandboxedCommands": False}
_FIXED_FLAGS = (
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--verbose",
    "--include-partial-messages",
    # Not the user's servers, nor the repository's.
    "--strict-mcp-config",
    # Bypassing permissions is refused to root.
    "--permission-mode=dontAsk",
)


class Launch(Struct, frozen=True):
    command: list[str]
    directory: Path
    env: Mapping[str, str]
    hooks: Mapping[str, tuple[Hook, ...]]
    # The other fields of the first control request.
    initialize: Json


def claude_program() -> str:
    """The SDK has no program in it on some platforms."""
    bundled = get_provider("claude").bundled_path
    return str(bundled) if bundled and bundled.exists() else "claude"


def launch_for(request: Request, folder: Path, settings: Json, session_flags: list[str]) -> Launch:
    """What is large goes in files under `folder`. This blocks."""
    options, env = request.options, _environment(request)
    private_dir(folder)
    if options.sandbox is not None:
        given = {key: value for key, value in options.sandbox.items() if value is not None}
        settings = {**settings, "sandbox": _BINDING_SANDBOX | given}
    flags = {
        "model": request.model,
        "fallback-model": options.fallback_model,
        "effort": request.effort_among(CLAUDE_EFFORTS),
        "betas": ",".join(options.betas),
        "debug-file": str(folder / DEBUG_LOG),
        "settings": json.dumps(settings) if settings else "",
    }
    initialize: dict[str, object] = {"forwardSubagentText": True}
    if options.agents:
        initialize["agents"] = options.agents
    if options.skills:
        initialize["skills"] = options.skills
    if options.system_prompt:
        flags["system-prompt-file"] = _written(folder / "system-prompt.md", options.system_prompt)
        # Otherwise a continued session keeps the system prompt that it began with.
        initialize["systemPromptSnapshot"] = False
    if options.mcp:
        servers, variables = _without_secrets(request.mcp_servers())
        flags["mcp-config"] = _written(folder / "mcp.json", json.dumps({"mcpServers": servers}))
        env |= variables
    if options.thinking == "enabled":
        budget = options.thinking_budget_tokens or DEFAULT_THINKING_BUDGET_TOKENS
        flags["max-thinking-tokens"] = str(budget)
    else:
        flags["thinking"] = options.thinking
    if request.output_schema is not None:
        flags["json-schema"] = json.dumps(request.output_schema)
    command = [
        claude_program(),
        *_FIXED_FLAGS,
        *session_flags,
        *(f"--{name}={value}" for name, value in flags.items() if value),
        *(f"--{name}={','.join(values)}" for name, values in _limits(options).items()),
        *(f"--add-dir={directory}" for directory in request.writable_directories),
    ]
    return Launch(command, request.directory, env, options.hooks, initialize)


def _environment(request: Request) -> dict[str, str]:
    env = program_environment(request)
    # It would take itself for a command of the Claude Code that runs this executor.
    env.pop("CLAUDECODE", None)
    return env | {
        "PWD": str(request.directory),
        "CLAUDE_CODE_ENTRYPOINT": request.env.get("CLAUDE_CODE_ENTRYPOINT", CLAUDE_ENTRYPOINT),
        # Otherwise it asks a model to name the session, and may not wait for the answer.
        "CLAUDE_CODE_DISABLE_TERMINAL_TITLE": "1",
        # It then says when it is idle.
        "CLAUDE_CODE_SDK_READS_SESSION_STATE": "1",
    }


def _written(path: Path, text: str) -> str:
    path.write_text(text, encoding="utf-8")
    return str(path)


def _without_secrets(servers: dict[str, dict[str, Any]]) -> tuple[Json, dict[str, str]]:
    """Move each value of `env` and `headers` to a variable, which Claude Code expands in memory."""
    variables: dict[str, str] = {}
    for server in servers.values():
        for key in server.keys() & {"env", "headers"}:
            for name, value in server[key].items():
                variable = f"RUNTALLY_MCP_{len(variables)}"
                variables[variable], server[key][name] = value, f"${{{variable}}}"
    return servers, variables


def _limits(options: AgentOptions) -> dict[str, list[str]]:
    """By flag. An empty list means none, and a missing one leaves Claude Code's default."""
    allowed = _CODING_TOOLS if options.allowed_tools is None else options.allowed_tools
    servers = [f"mcp__{name}" for name in options.mcp]
    skills = [f"Skill({name})" for name in options.skills]
    # Claude Code's search is always live.
    search = ["WebSearch"] if options.web_search_mode in ("disabled", "cached") else []
    limits = {
        "allowedTools": [*allowed, *servers, *skills],
        "disallowedTools": [*_ATTENDED_TOOLS, *search, *options.denied_tools],
    }
    if options.allowed_tools is not None:
        # A rule such as `Bash(git diff:*)` offers the tool, and permits only that use of it.
        limits["tools"] = [rule.partition("(")[0] for rule in (*allowed, *skills[:1])]
    if options.setting_sources is not None:
        limits["setting-sources"] = list(options.setting_sources)
    return limits
