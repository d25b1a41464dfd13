"""What a provider is asked, and what it answers."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from string import Template
from typing import Any

from msgspec import Struct, field

from executor_service.providers.idle_processes import IdleProcesses

Json = Mapping[str, Any]

# From least to most.
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra", "persistent")
CLAUDE_EFFORTS = EFFORTS[1:-2]
DEFAULT_THINKING_BUDGET_TOKENS = 10_000

# Claude Code's events that reach a node's hooks. The others come before the hooks are
# registered, or never come in an unattended call.
HOOK_EVENTS = (
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "UserPromptSubmit",
    "Stop",
    "SubagentStart",
    "SubagentStop",
    "PreCompact",
)


class Hook(Struct, frozen=True):
    # Returned to the agent as it is.
    response: Json
    # A regular expression for tool names. Empty matches all.
    matcher: str = ""
    timeout_seconds: float = 60


class AgentOptions(Struct, frozen=True):
    """A node's options, named as in a workflow file but in snake case."""

    # None permits every built-in tool, and () none.
    allowed_tools: tuple[str, ...] | None = None
    denied_tools: tuple[str, ...] = ()
    # One of EFFORTS; a provider takes the nearest that it has.
    effort: str = ""
    # "adaptive", "enabled" or "disabled".
    thinking: str = ""
    thinking_budget_tokens: int | None = None
    # By event name.
    hooks: Mapping[str, tuple[Hook, ...]] = field(default_factory=dict)
    skills: tuple[str, ...] = ()
    # Subagents by id, with the keys of a workflow file.
    agents: Mapping[str, Json] = field(default_factory=dict)
    # Servers by name. `$VAR` in their `env` and `headers` is expanded when the call is made.
    mcp: Mapping[str, Json] = field(default_factory=dict)
    # The only plugins to load, as NAME@MARKETPLACE. None leaves that to the user's settings.
    plugins: tuple[str, ...] | None = None
    system_prompt: str = ""
    fallback_model: str = ""
    betas: tuple[str, ...] = ()
    sandbox: Json | None = None
    setting_sources: tuple[str, ...] | None = None
    # "disabled", "cached" or "live".
    web_search_mode: str = ""


class Request(Struct, frozen=True):
    prompt: str
    directory: Path
    # Empty leaves the choice to the provider.
    model: str = ""
    # Beyond `directory` and its git directory.
    writable_directories: tuple[Path, ...] = ()
    # Added to the executor's environment.
    env: Mapping[str, str] = field(default_factory=dict)
    output_schema: Json | None = None
    # The session to go on from. Empty starts a new one.
    session_id: str = ""
    # Go on from there in such a way that others still can. See `service_kit.session_ids`.
    fork_session: bool = False
    # An earlier attempt of this call ran in that session, and `prompt` only says to go on.
    goes_on: bool = False
    # That attempt did not fail, so an answer that it got is taken without asking again.
    takes_earlier_answer: bool = False
    # Set if another executor may take the run over: the folder in which they share sessions.
    shared_sessions_dir: Path | None = None
    options: AgentOptions = AgentOptions()
    # Where an agent's process may come from, and go afterwards. With None it lasts for this call.
    idle_processes: IdleProcesses | None = None

    def variable(self, name: str) -> str:
        return self.env.get(name, os.environ.get(name, ""))

    def effort_among(self, offered: Collection[str]) -> str:
        """The offered level nearest to the one asked for."""
        asked = self.options.effort
        levels = [level for level in EFFORTS if level in offered]
        if asked not in EFFORTS or not levels:
            return asked
        return min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(asked)))

    def mcp_servers(self) -> dict[str, dict[str, Any]]:
        """With `$VAR` expanded in `env` and `headers`. An unset variable is empty."""
        variables = defaultdict(str, {**os.environ, **self.env})
        servers = {name: dict(server) for name, server in self.options.mcp.items()}
        for server in servers.values():
            for key in server.keys() & {"env", "headers"}:
                server[key] = {
                    name: Template(str(text)).safe_substitute(variables)
                    for name, text in server[key].items()
                }
        return servers


# Between an agent's messages in its output.
MESSAGE_SEPARATOR = "\n\n"


class Reply(Struct, frozen=True):
    text: str
    session_id: str = ""
    # Where the answer to `output_schema` is, if `text` holds more than that.
    json_text: str = ""
