"""A request as the settings of a Codex thread, on top of the user's own config."""

from typing import Any

from executor_service.providers.request import Json, Request

_SANDBOX_DEFAULTS = {
    "sandbox_workspace_write.network_access": True,
    "sandbox_workspace_write.exclude_slash_tmp": True,
}
_FEATURES_OFF = (
    # These bring MCP servers that the node has not named.
    "apps",
    "plugins",
    "skill_mcp_dependency_install",
    # It writes the whole environment to a file, which stays if Codex is killed.
    "shell_snapshot",
    # It waits for ever for a server that cannot be reached.
    "unbounded_connection_retries",
)
# For the command line, because Codex starts its plugins before any thread.
PROGRAM_SETTINGS = (
    *(f"features.{name}=false" for name in _FEATURES_OFF),
    "thread_unload_delay_secs=0",
)
_MCP_KEYS = {
    "command": "command",
    "args": "args",
    "env": "env",
    "cwd": "cwd",
    "url": "url",
    "headers": "http_headers",
}


def thread_settings(request: Request, user: Json) -> Json:
    """`user` is the answer to `config/read`."""
    config = user["config"]
    overrides: dict[str, Any] = {}
    settings: dict[str, Any] = {
        "cwd": str(request.directory),
        "model": request.model or None,
        "approvalPolicy": "never",
        "developerInstructions": request.options.system_prompt or None,
        "config": overrides,
    }
    if not config.get("default_permissions"):
        settings["sandbox"] = config.get("sandbox_mode") or "workspace-write"
        own_roots = (config.get("sandbox_workspace_write") or {}).get("writable_roots") or []
        roots = [*own_roots, *request.writable_directories]
        overrides["sandbox_workspace_write.writable_roots"] = list(map(str, roots))
        for key in _SANDBOX_DEFAULTS.keys() - user["origins"].keys():
            overrides[key] = _SANDBOX_DEFAULTS[key]
    if request.options.web_search_mode:
        overrides["web_search"] = request.options.web_search_mode
    unnamed = {name: {"enabled": False} for name in config.get("mcp_servers") or ()}
    named = {name: _mcp_server(server) for name, server in request.mcp_servers().items()}
    overrides["mcp_servers"] = unnamed | named
    overrides["model_providers"] = {
        name: {"request_max_retries": 0}
        for name, provider in (config.get("model_providers") or {}).items()
        if _would_retry_silently(name, provider)
    }
    overrides |= _without_our_logging(request, config.get("shell_environment_policy") or {})
    return settings


def _without_our_logging(request: Request, policy: Json) -> Json:
    """Codex runs with a RUST_LOG of ours, which its commands must not inherit."""
    if "RUST_LOG" in (policy.get("set") or {}):
        return {}
    if own := request.variable("RUST_LOG"):
        return {"shell_environment_policy.set.RUST_LOG": own}
    if policy.get("filters"):
        return {"shell_environment_policy.filters.RUST_LOG": "exclude"}
    return {"shell_environment_policy.exclude": [*(policy.get("exclude") or ()), "RUST_LOG"]}


def _would_retry_silently(name: str, provider: Json) -> bool:
    """Codex announces only its retries of a stream, so those should be the only ones.

    A built-in provider does not take the setting.
    """
    return provider.get("request_max_retries") is None and not name.startswith("amazon-bedrock")


def _mcp_server(server: Json) -> Json:
    known = {theirs: server[ours] for ours, theirs in _MCP_KEYS.items() if ours in server}
    # Naming a server on a node is its approval; nobody is there to be asked.
    return known | {"default_tools_approval_mode": "approve", "enabled": True, "required": True}
