"""A request as Claude Code's options."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import claude_agent_sdk as sdk

from executor_service.providers.request import (
    CLAUDE_EFFORTS,
    DEFAULT_THINKING_BUDGET_TOKENS,
    AgentOptions,
    Hook,
    Json,
    Request,
)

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
_AGENT_KEYS = frozenset(field.name for field in fields(sdk.AgentDefinition))
_LONGEST_MESSAGE_BYTES = 512 * 2**20


def claude_options(request: Request, env: Mapping[str, str], scratch: Path) -> dict[str, Any]:
    """Arguments for ClaudeAgentOptions. What is large goes in files under `scratch`."""
    options = request.options
    arguments: dict[str, Any] = {
        "cwd": request.directory,
        "add_dirs": list(request.writable_directories),
        "env": dict(env),
        # Not the user's servers, nor the repository's.
        "strict_mcp_config": True,
        "model": request.model or None,
        "fallback_model": options.fallback_model or None,
        "effort": request.effort_among(CLAUDE_EFFORTS) or None,
        "betas": list(options.betas),
        "resume": request.session_id or None,
        "fork_session": request.fork_session and bool(request.session_id),
        "system_prompt": {"type": "preset", "preset": "claude_code"},
        # Bypassing permissions is refused to root.
        "permission_mode": "dontAsk",
        # A prompt holds other nodes' outputs, in which `/command` and `@file` are only text.
        "verbatim_prompts": True,
        "include_partial_messages": True,
        "forward_subagent_text": True,
        "wait_for_background_agents": True,
        "max_buffer_size": _LONGEST_MESSAGE_BYTES,
        "skills": list(options.skills) or None,
        "agents": {name: _agent(agent) for name, agent in options.agents.items()},
        "hooks": {event: list(map(_matcher, hooks)) for event, hooks in options.hooks.items()},
        "extra_args": {"debug-file": str(scratch / DEBUG_LOG)},
        **_tool_limits(options),
    }
    if options.system_prompt:
        path = scratch / "system-prompt.md"
        path.write_text(options.system_prompt, encoding="utf-8")
        arguments["extra_args"]["system-prompt-file"] = str(path)
        # Otherwise a continued session keeps the system prompt that it began with.
        arguments["system_prompt"]["snapshot"] = False
    if options.mcp:
        arguments["mcp_servers"] = path = scratch / "mcp.json"
        servers, variables = _without_secrets(request.mcp_servers())
        path.write_text(json.dumps({"mcpServers": servers}), encoding="utf-8")
        arguments["env"] |= variables
    if options.thinking:
        budget = options.thinking_budget_tokens or DEFAULT_THINKING_BUDGET_TOKENS
        arguments["thinking"] = {"type": options.thinking, "budget_tokens": budget}
    if options.sandbox is not None:
        arguments["sandbox"] = {**_BINDING_SANDBOX, **options.sandbox}
    if options.setting_sources is not None:
        arguments["setting_sources"] = list(options.setting_sources)
    if request.output_schema is not None:
        arguments["output_format"] = {"type": "json_schema", "schema": request.output_schema}
    return arguments


def _without_secrets(servers: dict[str, dict[str, Any]]) -> tuple[Json, dict[str, str]]:
    """Move each value of `env` and `headers` to a variable, which Claude Code expands in memory."""
    variables: dict[str, str] = {}
    for server in servers.values():
        for key in server.keys() & {"env", "headers"}:
            for name, value in server[key].items():
                variable = f"RUNTALLY_MCP_{len(variables)}"
                variables[variable], server[key][name] = value, f"${{{variable}}}"
    return servers, variables


def _tool_limits(options: AgentOptions) -> dict[str, Any]:
    servers = [f"mcp__{name}" for name in options.mcp]
    # Claude Code's search is always live.
    search = ["WebSearch"] if options.web_search_mode in ("disabled", "cached") else []
    limits = {"disallowed_tools": [*_ATTENDED_TOOLS, *search, *options.denied_tools]}
    if options.allowed_tools is None:
        return limits | {"allowed_tools": [*_CODING_TOOLS, *servers]}
    # A rule such as `Bash(git diff:*)` offers the tool, and permits only that use of it.
    offered = [rule.partition("(")[0] for rule in options.allowed_tools]
    return limits | {
        "tools": [*offered, "Skill"] if options.skills else offered,
        "allowed_tools": [*options.allowed_tools, *servers],
    }


def _agent(definition: Json) -> sdk.AgentDefinition:
    return sdk.AgentDefinition(**{key: definition[key] for key in definition.keys() & _AGENT_KEYS})


def _matcher(hook: Hook) -> sdk.HookMatcher:
    async def respond(*_event: object) -> Any:
        return dict(hook.response)

    return sdk.HookMatcher(hook.matcher or None, [respond], hook.timeout_seconds)
